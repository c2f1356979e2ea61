"""The streaming LSTM encoder (He et al. 2019)."""

import gin
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Natural, Size
from rnnt.config.validation import checked
from rnnt.errors import UserError
from rnnt.models.base import StreamingEncoder
from rnnt.models.encoders.subsampling import stack_frames
from rnnt.models.layers import check_rate, dropout
from rnnt.models.lstm import Lstm
from rnnt.structs import Context, Padded, State


@gin.register
@checked
class LstmEncoder(StreamingEncoder):
    """Forward LSTM layers on stacked frames. The size of a stream's chunk never changes its output.

    Args:
        input_width: Of a frame of features. The model supplies it.
        units: Of each layer's cell.
        projection: The width to which each layer's output is projected, or None.
        layers: How many there are.
        layer_norm: Normalises each gate's input.
        stack: Feature frames that are joined into one input.
        reduction: Frames that are joined into one again, after the first `reduce_after` layers.
        reduce_after: How many layers run at the higher frame rate.
        dropout: The rate, on each layer's output.

    Raises:
        UserError: If a count is below 1, no layer follows the reduction, or the rate is out of range.
    """

    def __init__(
        self,
        input_width: int,
        units: Size = 2048,
        projection: Natural | None = 640,
        layers: Size = 8,
        layer_norm: bool = True,
        stack: int = 3,
        reduction: int = 2,
        reduce_after: int = 2,
        dropout: BelowOne = 0.1,
    ) -> None:
        super().__init__("lstm_encoder", projection or units, stack * reduction)
        if min(stack, reduction) < 1 or not 1 <= reduce_after < layers:
            raise UserError(
                "LstmEncoder's stack, reduction and reduce_after must be at least 1, and reduce_after below its layers."
            )
        self.rate = check_rate("LstmEncoder.dropout", dropout)
        self._joined = [{0: stack, reduce_after: reduction}.get(i, 1) for i in range(layers)]
        self.lstms = [
            Lstm(f"lstm_{i}", joined * (self.width if i else input_width), units, projection, layer_norm)
            for i, joined in enumerate(self._joined)
        ]

    def call(self, features: Padded, context: Context) -> Padded:
        return self._encode(features, self.initial_state(tf.shape(features.values)[0]), context)[0]

    def initial_state(self, batch_size: tf.Tensor | int) -> State:
        return tuple(lstm.initial_state(batch_size) for lstm in self.lstms)

    def step(self, features: Padded, state: State) -> tuple[Padded, State]:
        return self._encode(features, state, Context())

    def _encode(self, x: Padded, state: State, context: Context) -> tuple[Padded, State]:
        x, new_state = Padded(x.zeroed(), x.lengths), []
        for lstm, joined, before in zip(self.lstms, self._joined, state, strict=True):
            x = stack_frames(x, joined) if joined > 1 else x
            values, after = lstm(x.values, before)
            x = Padded(dropout(values, self.rate, context), x.lengths)
            new_state.append(after)
        return x, tuple(new_state)
