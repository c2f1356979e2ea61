"""An LSTM layer."""

import keras
import tensorflow as tf

from rnnt.models.layers.basic import Linear
from rnnt.module import Module
from rnnt.ops.placement import has_cudnn
from rnnt.ops.recurrence import Cell, LstmState, cudnn_lstm, lstm_loop, plain_lstm_loop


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
        self.units, self.width = units, projection or units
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

    def _cell(self) -> Cell:
        """The weights, read and cast once, outside the loop."""
        projection = None if self.projection is None else self.projection.matrix()
        norm = (each if each is None else tf.convert_to_tensor(each) for each in (self.gate_scale, self.gate_offset))
        return Cell(self.from_state.matrix(), projection, *norm)
