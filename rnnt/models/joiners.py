"""Joiners: from an encoder frame and a token history to logits."""

from collections.abc import Sequence
from typing import Literal

import gin
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Natural, Size
from rnnt.config.validation import checked
from rnnt.errors import UserError
from rnnt.models.base import Joiner
from rnnt.models.layers import Linear, TokenLogits
from rnnt.ops.random import keyed_uniform

Activation = Literal["tanh", "relu"]

_ACTIVATIONS = {"tanh": tf.tanh, "relu": tf.nn.relu}


@gin.register
@checked
class AdditiveJoiner(Joiner):
    """An output layer on activation(frame + history), read as a softmax over blank and labels.

    Args:
        encoder_width: Of an encoder frame. The model supplies it, and the next two.
        predictor_width: Of the predictor's output.
        vocabulary: V, the number of tokens with the blank.
        width: J, to which both inputs are projected.
        dropout: The rate, on the hidden layer.
        activation: "tanh" or "relu".
    """

    def __init__(
        self,
        encoder_width: int,
        predictor_width: int,
        vocabulary: int,
        width: Size = 320,
        dropout: BelowOne = 0.0,
        activation: Activation = "tanh",
    ) -> None:
        super().__init__("joiner", vocabulary)
        self.width = width
        self.rate = dropout
        self._activation = _ACTIVATIONS[activation]
        self.from_encoder = Linear("from_encoder", encoder_width, width)
        self.from_predictor = Linear("from_predictor", predictor_width, width, bias=False)
        self.to_logits = TokenLogits("to_logits", width, vocabulary)

    def project_encoder(self, encoded: tf.Tensor) -> tf.Tensor:
        return self.from_encoder(encoded)

    def project_predictor(self, predicted: tf.Tensor) -> tf.Tensor:
        return self.from_predictor(predicted)

    def call(self, frames: tf.Tensor, histories: tf.Tensor, keys: tf.Tensor | None = None) -> tf.Tensor:
        hidden = self._activation(frames + histories)
        if keys is not None and self.rate:
            hidden *= self.cast(keyed_uniform(keys, self.width) >= self.rate) / (1 - self.rate)
        return tf.cast(self.to_logits(hidden), tf.float32)


@gin.register
@checked
class HatJoiner(AdditiveJoiner):
    """The hybrid autoregressive transducer's (Variani et al. 2020): a sigmoid for the blank, a softmax over labels.

    It takes `AdditiveJoiner`'s arguments.
    """

    def __init__(
        self,
        encoder_width: int,
        predictor_width: int,
        vocabulary: int,
        width: Size = 320,
        dropout: BelowOne = 0.0,
        activation: Activation = "tanh",
    ) -> None:
        super().__init__(encoder_width, predictor_width, vocabulary, width, dropout, activation)
        self.to_logits.expect_blanks(rivals=1)

    def log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        blank, labels = tf.split(logits, [1, self.vocabulary - 1], axis=-1)
        wait, emit = _log_sigmoids(blank)
        return tf.concat([wait, emit + tf.nn.log_softmax(labels)], axis=-1)

    def arc_scores(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        wait, emit = _log_sigmoids(logits[:, :1])
        label = tf.gather(logits, labels[:, None], batch_dims=1) - tf.reduce_logsumexp(logits[:, 1:], 1, keepdims=True)
        return tf.concat([wait, emit + label], axis=1)


def _log_sigmoids(x: tf.Tensor) -> list[tf.Tensor]:
    """Of [..., 1] `x` and of its negative, in ops that every runtime has."""
    return tf.split(tf.nn.log_softmax(tf.concat([x, tf.zeros_like(x)], axis=-1)), 2, axis=-1)


@gin.register
@checked
class TdtJoiner(AdditiveJoiner):
    """The token-and-duration transducer's (Xu et al. 2023). After its V token logits come one for each duration.

    It takes `AdditiveJoiner`'s arguments, and these:

    Args:
        durations: The frames that a token may advance; a blank never takes 0. With 0 and 1 among them, every
            transcript has an alignment.
        zero_duration_blank: In greedy search, a blank whose likeliest duration is 0 advances one frame, as in NeMo.
            Otherwise it advances by its likeliest other duration.

    Raises:
        UserError: If `durations` do not rise from 0 and 1.
    """

    def __init__(
        self,
        encoder_width: int,
        predictor_width: int,
        vocabulary: int,
        width: Size = 320,
        dropout: BelowOne = 0.0,
        durations: Sequence[Natural] = (0, 1, 2, 3, 4),
        activation: Activation = "tanh",
        zero_duration_blank: bool = False,
    ) -> None:
        if list(durations[:2]) != [0, 1] or list(durations) != sorted(set(durations)):
            raise UserError(f"TdtJoiner.durations is {durations}. Give rising whole numbers that begin with 0 and 1.")
        super().__init__(encoder_width, predictor_width, vocabulary + len(durations), width, dropout, activation)
        self.vocabulary = vocabulary
        self.durations = tuple(durations)
        self.zero_duration_blank = zero_duration_blank
        blank_moves = [(frames, 0) for frames in durations[1:]]
        label_moves = [(frames, 1) for frames in durations]
        self.moves = (*blank_moves, *label_moves)

    def log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(logits[..., : self.vocabulary])

    def duration_log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(logits[..., self.vocabulary :])

    def arc_scores(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        tokens = super().arc_scores(logits[:, : self.vocabulary], labels)
        durations = self.duration_log_probs(logits)
        return tf.concat([tokens[:, :1] + durations[:, 1:], tokens[:, 1:] + durations], axis=1)
