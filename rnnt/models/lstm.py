"""An LSTM layer, and its recurrence: one step, a loop with its gradient, and the same through cuDNN."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from rnnt.models.layers import Linear
from rnnt.module import Module
from rnnt.ops.devices import has_cudnn
from rnnt.ops.graph import custom_gradient, shaped_like
from rnnt.ops.normalization import EPSILON

LstmState = tuple[tf.Tensor, tf.Tensor]
"""The [B, W] output, and the [B, U] float32 cell."""

_FORGET_BIAS = 1.0


class Lstm(Module):
    """One layer. On a GPU it is one call of cuDNN, unless it has a projection or a norm, or XLA compiles it.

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
        self.units = units
        self.width = projection or units
        self.from_input = Linear("from_input", inputs, 4 * units, bias=not layer_norm)
        self.from_state = Linear("from_state", self.width, 4 * units, bias=False)
        self.projection = Linear("projection", units, self.width, bias=False) if projection else None
        self.gate_scale: keras.Variable = self.parameter("gate_scale", [4 * units], "ones") if layer_norm else None
        self.gate_offset: keras.Variable = self.parameter("gate_offset", [4 * units], "zeros") if layer_norm else None
        self._exporting = False

    def prepare_for_export(self) -> None:
        """Keeps to a plain loop, which every runtime has."""
        self._exporting = True

    def initial_state(self, batch_size: tf.Tensor | int) -> LstmState:
        """The [B, width] output, and the [B, units] cell, which stays in float32."""
        return tf.zeros([batch_size, self.width], self.compute_dtype), tf.zeros([batch_size, self.units])

    def call(self, x: tf.Tensor, state: LstmState) -> tuple[tf.Tensor, LstmState]:
        """[B, T, inputs] to [B, T, width], and the state after the last step."""
        cell = self._cell()
        if x.shape[1] == 1:
            state, _ = cell.step(self.from_input(x[:, 0]), state)
            return state[0][:, None], state
        if cell.projection is None and cell.scale is None and not self._exporting and has_cudnn():
            bias = tf.convert_to_tensor(self.from_input.bias)
            outputs, state = cudnn_lstm(x, state, self.from_input.matrix(), cell.kernel, bias)
        else:
            loop = plain_lstm_loop if self._exporting else lstm_loop
            outputs, state = loop(cell, self.from_input(tf.transpose(x, [1, 0, 2])), state)
            outputs = tf.transpose(outputs, [1, 0, 2])
        return tf.ensure_shape(outputs, [*x.shape[:2], self.width]), state

    def _cell(self) -> "Cell":
        """The weights, read and cast once, outside the loop."""
        projection = None if self.projection is None else self.projection.matrix()
        kernel = self.from_state.matrix()
        if self.gate_scale is None:
            return Cell(kernel, projection, None, None)
        return Cell(kernel, projection, tf.convert_to_tensor(self.gate_scale), tf.convert_to_tensor(self.gate_offset))


class Cell(NamedTuple):
    """The weights that each step uses. The gates are in the order input, forget, candidate, output.

    Attributes:
        kernel: [W, 4U] from the last output to the gates.
        projection: [U, W] from the cell's output to the step's, or None.
        scale: [4U] float32 of each gate's layer norm, or None.
        offset: Likewise.
    """

    kernel: tf.Tensor
    projection: tf.Tensor | None
    scale: tf.Tensor | None
    offset: tf.Tensor | None

    def step(self, projected_input: tf.Tensor, state: LstmState) -> tuple[LstmState, tf.Tensor]:
        """From the input's [B, 4U] term of the gates to the next state, and the gates before their norm."""
        output, cell = state
        summed = projected_input + output @ self.kernel
        input_gate, forget_gate, candidate, output_gate = self.gates(summed)[0]
        new_cell = forget_gate * cell + input_gate * candidate
        new_output = tf.cast(output_gate * tf.tanh(new_cell), output.dtype)
        if self.projection is not None:
            new_output @= self.projection
        return shaped_like((new_output, new_cell), (output, cell)), summed

    def gates(self, summed: tf.Tensor) -> tuple[list[tf.Tensor], tuple[tf.Tensor, ...]]:
        """From [N, 4U] to four [N, U] gates; and with a norm, its [4N, U] result and [4N, 1] inverse deviation."""
        gates = tf.cast(summed, tf.float32)
        units = summed.shape[1] // 4
        norm: tuple[tf.Tensor, ...] = ()
        if self.scale is not None:
            rows = tf.reshape(gates, [-1, units])
            centred = rows - tf.reduce_mean(rows, 1, keepdims=True)
            inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + EPSILON)
            unit = centred * inverse
            norm = unit, inverse
            gates = tf.reshape(unit, [-1, 4 * units]) * self.scale + self.offset
        input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, axis=-1)
        activated = [
            tf.sigmoid(input_gate),
            tf.sigmoid(forget_gate + _FORGET_BIAS),
            tf.tanh(candidate),
            tf.sigmoid(output_gate),
        ]
        return activated, norm


def lstm_loop(cell: Cell, projected_inputs: tf.Tensor, state: LstmState) -> tuple[tf.Tensor, LstmState]:
    """Runs a cell over the inputs' [T, B, 4U] terms of the gates. Returns [T, B, W] outputs, and the last state.

    Autodiff through a loop stores each step's shapes and indices on a GPU, and waits for each as it reads them back.
    This gradient waits for nothing, and leaves all that does not recur to one large op after its loop.
    """

    @custom_gradient
    def differentiable(*inputs: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], Callable]:
        projected, output, memory, *weights = map(tf.stop_gradient, inputs)  # Or a tape would record the loop.
        remaining = iter(weights)
        fixed = Cell._make(weight if weight is None else next(remaining) for weight in cell)
        last, history = _forward(fixed, projected, (output, memory), keep=True)

        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            to_outputs, to_output, to_memory = map(tf.convert_to_tensor, upstream)
            return _backward(fixed, (output, memory), history, to_outputs, (to_output, to_memory))

        return (history[0], *last), gradient

    weights = [weight for weight in cell if weight is not None]
    outputs, output, memory = differentiable(projected_inputs, *state, *weights)
    return outputs, (output, memory)


def plain_lstm_loop(cell: Cell, projected_inputs: tf.Tensor, state: LstmState) -> tuple[tf.Tensor, LstmState]:
    """`lstm_loop` with nothing kept for a gradient, which the converters of an export would not leave out."""
    last, (outputs,) = _forward(cell, projected_inputs, state, keep=False)
    return outputs, last


def cudnn_lstm(
    x: tf.Tensor, state: LstmState, input_kernel: tf.Tensor, state_kernel: tf.Tensor, bias: tf.Tensor
) -> tuple[tf.Tensor, LstmState]:
    """A layer without a norm or a projection, as one call of cuDNN. It is in float32, so that the cell is.

    Args:
        x: [B, T, D] inputs.
        state: Before the first step.
        input_kernel: [D, 4U].
        state_kernel: [U, 4U].
        bias: [4U], without the forget gate's fixed bias.

    Returns:
        [B, T, U] outputs of the state's type, and the last state.
    """
    units = state_kernel.shape[0]
    dtype = state[0].dtype
    x = tf.cast(x, tf.float32)
    output, cell = (tf.cast(each, tf.float32) for each in state)
    # cuDNN has our order of gates, matrices of [units, inputs], and a second bias, which takes the fixed one.
    kernels = [tf.reshape(tf.transpose(tf.cast(kernel, tf.float32)), [-1]) for kernel in (input_kernel, state_kernel)]
    fixed_bias = tf.constant(np.repeat([0.0, _FORGET_BIAS, 0.0, 0.0], units), tf.float32)
    outputs, output, cell, *_ = tf.raw_ops.CudnnRNNV3(
        input=x,
        input_h=tf.expand_dims(output, 1),
        input_c=tf.expand_dims(cell, 1),
        params=tf.concat([*kernels, fixed_bias, tf.cast(bias, tf.float32)], axis=0),
        sequence_lengths=tf.fill(tf.shape(x)[:1], tf.shape(x)[1]),
        rnn_mode="lstm",
        is_training=True,
        time_major=False,
    )
    last_output = tf.cast(tf.squeeze(output, 1), dtype)
    return tf.cast(outputs, dtype), (last_output, tf.squeeze(cell, 1))


def _forward(
    cell: Cell, projected_inputs: tf.Tensor, state: LstmState, keep: bool
) -> tuple[LstmState, list[tf.Tensor]]:
    """The last state; and of every step the output and, to `keep`, the cell and the gates before their norm."""
    steps = tf.shape(projected_inputs)[0]
    dtype = projected_inputs.dtype
    inputs = tf.TensorArray(dtype, steps).unstack(projected_inputs)

    def body(t: tf.Tensor, state: LstmState, history: list[tf.TensorArray]) -> tuple:
        state, summed = cell.step(inputs.read(t), state)
        history = [array.write(t, new) for array, new in zip(history, (*state, summed), strict=False)]
        return t + 1, state, history

    dtypes = [dtype, tf.float32, dtype] if keep else [dtype]
    empty = [tf.TensorArray(each, steps) for each in dtypes]
    _, last, history = tf.while_loop(lambda t, *_: t < steps, body, (0, tuple(state), empty))
    widths = state[0].shape[1], state[1].shape[1], projected_inputs.shape[2]
    pairs = zip(history, widths, strict=False)
    return last, [tf.ensure_shape(array.stack(), [None, None, width]) for array, width in pairs]


def _backward(
    cell: Cell, first: LstmState, history: list[tf.Tensor], to_outputs: tf.Tensor, to_last: LstmState
) -> list[tf.Tensor]:
    """The gradients of the projected inputs, of the first state, and of the weights that the cell has."""
    outputs, memories, summed = history
    steps = tf.shape(summed)[0]
    units = memories.shape[2]
    dtype = summed.dtype
    with tf.control_dependencies([to_outputs]):  # Or every layer's gates would be made at once, and wait in memory.
        summed = tf.identity(summed)
        memories = tf.identity(memories)

    def by_step(rows: tf.Tensor) -> tf.TensorArray:
        return tf.TensorArray(rows.dtype, steps).unstack(tf.reshape(rows, [steps, -1, rows.shape[-1]]))

    # What each step multiplies its gradients by does not depend on them.
    (input_gate, forget_gate, candidate, output_gate), norm = cell.gates(_rows(summed))
    squashed = tf.tanh(_rows(memories))
    slopes = [
        tf.raw_ops.SigmoidGrad(y=input_gate, dy=candidate),
        tf.raw_ops.SigmoidGrad(y=forget_gate, dy=_rows_before(first[1], memories)),
        tf.raw_ops.TanhGrad(y=candidate, dy=input_gate),
        tf.raw_ops.SigmoidGrad(y=output_gate, dy=squashed),
    ]
    output_slope = tf.raw_ops.TanhGrad(y=squashed, dy=output_gate)
    factors = [to_outputs, output_slope, tf.concat(slopes, 1), forget_gate, *norm]
    arrays = [*map(by_step, factors)]

    def body(t: tf.Tensor, to_state: LstmState, found: list[tf.TensorArray]) -> tuple:
        direct, through_output, slope, remembered, *norm = (array.read(t) for array in arrays)
        to_output = to_state[0] + direct
        unprojected = to_output
        if cell.projection is not None:
            unprojected = tf.matmul(to_output, cell.projection, transpose_b=True)
        unprojected = tf.cast(unprojected, tf.float32)
        to_memory = to_state[1] + unprojected * through_output
        to_gates = tf.concat([to_memory, to_memory, to_memory, unprojected], 1) * slope
        to_summed = to_gates
        if norm:
            unit, inverse = norm
            to_unit = tf.reshape(to_gates * cell.scale, [-1, units])
            along = unit * tf.reduce_mean(to_unit * unit, 1, keepdims=True)
            centred = to_unit - tf.reduce_mean(to_unit, 1, keepdims=True)
            to_summed = tf.reshape((centred - along) * inverse, [-1, 4 * units])
        to_summed = tf.cast(to_summed, dtype)
        earlier = tf.matmul(to_summed, cell.kernel, transpose_b=True), to_memory * remembered
        written = [array.write(t, new) for array, new in zip(found, (to_summed, to_output, to_gates), strict=True)]
        return t - 1, shaped_like(earlier, to_state), written

    empty = [tf.TensorArray(each, steps) for each in (dtype, dtype, tf.float32)]
    _, to_first, found = tf.while_loop(lambda t, *_: t >= 0, body, (steps - 1, tuple(to_last), empty))
    to_summed = tf.ensure_shape(found[0].stack(), summed.shape)
    to_weights = [tf.matmul(_rows_before(first[0], outputs), _rows(to_summed), transpose_a=True)]
    if cell.projection is not None:
        to_each_output = tf.reshape(found[1].stack(), [-1, outputs.shape[2]])
        to_weights.append(tf.matmul(tf.cast(output_gate * squashed, dtype), to_each_output, transpose_a=True))
    if norm:
        to_gates = tf.reshape(found[2].stack(), [-1, 4 * units])
        unit = tf.reshape(norm[0], [-1, 4 * units])
        to_weights += [tf.reduce_sum(to_gates * unit, 0), tf.reduce_sum(to_gates, 0)]
    return [to_summed, *to_first, *to_weights]


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[-1]])


def _rows_before(first: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
    """From a [B, D] state and its [T, B, D] values after each step, to [T * B, D] those before each."""
    return tf.concat([first, _rows(after[:-1])], axis=0)
