"""Predictors: what the transducer remembers of the tokens so far."""

import gin
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Natural, Size
from rnnt.config.validation import checked
from rnnt.models.base import Predictor
from rnnt.models.layers import Embedding, Linear, dropout
from rnnt.models.lstm import Lstm
from rnnt.structs import BLANK, Context, State


@gin.register
@checked
class LstmPredictor(Predictor):
    """LSTM layers over an embedding, which is as wide as their output by default.

    Args:
        vocabulary: V, the number of tokens with the blank. The model supplies it.
        units: Of each layer's cell.
        layers: How many there are.
        embedding_width: By default the output's width.
        dropout: The rate, on each layer's input and on the output.
        projection: The width to which each layer's output is projected, or None.
        layer_norm: Normalises each gate's input.
    """

    def __init__(
        self,
        vocabulary: int,
        units: Size = 320,
        layers: Size = 1,
        embedding_width: Natural | None = None,
        dropout: BelowOne = 0.1,
        projection: Natural | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__("lstm_predictor", projection or units)
        embedding_width = embedding_width or self.width
        self.rate = dropout
        self.embedding = Embedding("embedding", vocabulary, embedding_width)
        self.lstms = [
            Lstm(f"lstm_{i}", self.width if i else embedding_width, units, projection, layer_norm)
            for i in range(layers)
        ]

    def initial_state(self, batch_size: tf.Tensor | int) -> State:
        return tuple(lstm.initial_state(batch_size) for lstm in self.lstms)

    def call(self, tokens: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        x = self.embedding(tokens)
        new_state = []
        for lstm, before in zip(self.lstms, state, strict=True):
            x, after = lstm(dropout(x, self.rate, context), before)
            new_state.append(after)
        return dropout(x, self.rate, context), tuple(new_state)


@gin.register
@checked
class StatelessPredictor(Predictor):
    """Sees only the last `history` tokens (Ghodsi et al. 2020), so it cannot learn a small corpus by heart.

    Args:
        vocabulary: V, the number of tokens with the blank. The model supplies it.
        width: Of the embedding and of the output.
        history: How many tokens it sees.
        dropout: The rate, on the output.
    """

    def __init__(self, vocabulary: int, width: Size = 256, history: Size = 2, dropout: BelowOne = 0.1) -> None:
        super().__init__("stateless_predictor", width)
        self.history = history
        self.rate = dropout
        self.embedding = Embedding("embedding", vocabulary, width)
        self.mix = Linear("mix", history * width, width)

    def initial_state(self, batch_size: tf.Tensor | int) -> State:
        # A GPU would leave int32 tokens to the host, and wait for it at each step of a search.
        return tf.fill([batch_size, self.history], tf.constant(BLANK, tf.int64))

    def call(self, tokens: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        tokens = tf.cast(tokens, state.dtype)
        count = tf.shape(tokens)[1]
        known = tf.concat([state, tokens], axis=1)
        recent = [self.embedding(known[:, i : i + count]) for i in range(1, self.history + 1)]
        outputs = tf.nn.relu(self.mix(tf.concat(recent, axis=-1)))
        return dropout(outputs, self.rate, context), tf.ensure_shape(known[:, count:], state.shape)
