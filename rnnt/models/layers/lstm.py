"""An LSTM layer whose loop is bounded, so that XLA can differentiate it."""

from collections.abc import Callable

import keras
import tensorflow as tf

from rnnt.models.layers.basic import Linear
from rnnt.module import Module

LstmState = tuple[tf.Tensor, tf.Tensor]


class Lstm(Module):
    """One layer.

    Args:
        name: The layer's name.
        inputs: The width of an input.
        units: Of the cell. Its forget gate has a fixed bias of 1, beside the learnt one.
        projection: The width to which the output is projected, before it is fed back (Sak et al. 2014).
        layer_norm: Normalises each gate's input (Ba et al. 2016).

    Attributes:
        width: Of the output.
    """

    def __init__(
        self, name: str, inputs: int, units: int, projection: int | None = None, layer_norm: bool = False
    ) -> None:
        super().__init__(name)
        self.units, self.width = units, projection or units
        self.from_input = Linear("from_input", inputs, 4 * units, bias=not layer_norm)
        self.from_state = Linear("from_state", self.width, 4 * units, bias=False)
        self.projection = Linear("projection", units, self.width, bias=False) if projection else None
        self.gate_scale: keras.Variable = self.parameter("gate_scale", [4 * units], "ones") if layer_norm else None
        self.gate_offset: keras.Variable = self.parameter("gate_offset", [4 * units], "zeros") if layer_norm else None
        self._bounded = True

    def prepare_for_export(self) -> None:
        """Drops the loop's bound, which only a gradient needs: tf2onnx gives a constant one the wrong type."""
        self._bounded = False

    def initial_state(self, batch_size: tf.Tensor | int) -> LstmState:
        """The [B, width] output, and the [B, units] cell, which stays in float32."""
        return tf.zeros([batch_size, self.width], self.compute_dtype), tf.zeros([batch_size, self.units])

    def call(self, x: tf.Tensor, state: LstmState) -> tuple[tf.Tensor, LstmState]:
        """[B, T, inputs] to [B, T, width], and the state after the last step."""
        step = self._cell()
        if x.shape[1] == 1:
            state = step(self.from_input(x[:, 0]), state)
            return state[0][:, None], state
        steps = tf.shape(x)[1]
        projected_inputs = tf.TensorArray(self.compute_dtype, steps).unstack(
            self.from_input(tf.transpose(x, [1, 0, 2]))
        )

        def body(t: tf.Tensor, state: LstmState, outputs: tf.TensorArray) -> tuple:
            state = step(projected_inputs.read(t), state)
            return t + 1, state, outputs.write(t, state[0])

        start = (0, tuple(state), tf.TensorArray(self.compute_dtype, steps))
        bound = steps if self._bounded else None
        _, state, outputs = tf.while_loop(lambda t, *_: t < steps, body, start, maximum_iterations=bound)
        return tf.ensure_shape(tf.transpose(outputs.stack(), [1, 0, 2]), [*x.shape[:2], self.width]), state

    def _cell(self) -> Callable[[tf.Tensor, LstmState], LstmState]:
        """One step, on weights that are read and cast once, outside the loop."""
        kernel = self.from_state.matrix()
        projection = None if self.projection is None else self.projection.matrix()
        norm = [tf.convert_to_tensor(weight) for weight in (self.gate_scale, self.gate_offset) if weight is not None]

        def step(projected_input: tf.Tensor, state: LstmState) -> LstmState:
            output, cell = state
            gates = tf.cast(projected_input + output @ kernel, tf.float32)
            if norm:
                gates = _each_gate_normalized(gates, self.units) * norm[0] + norm[1]
            input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, axis=-1)
            new_cell = tf.sigmoid(forget_gate + 1.0) * cell + tf.sigmoid(input_gate) * tf.tanh(candidate)
            new_output = tf.cast(tf.sigmoid(output_gate) * tf.tanh(new_cell), output.dtype)
            if projection is not None:
                new_output @= projection
            return tf.ensure_shape(new_output, output.shape), tf.ensure_shape(new_cell, cell.shape)

        return step


def _each_gate_normalized(gates: tf.Tensor, units: int) -> tf.Tensor:
    rows = tf.reshape(gates, [-1, units])
    centred = rows - tf.reduce_mean(rows, 1, keepdims=True)
    unit = centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + 1e-5)
    return tf.reshape(unit, [-1, 4 * units])
