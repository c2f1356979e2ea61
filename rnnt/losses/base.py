"""The interface of a loss."""

from collections.abc import Callable

import tensorflow as tf

from rnnt.config.registry import build_with
from rnnt.models.base import Joiner
from rnnt.module import Module
from rnnt.structs import Context, Padded

Terms = dict[str, tf.Tensor]


class Loss(Module):
    """The base class of losses: from the encoder's and predictor's outputs to a loss for each utterance.

    A subclass implements `call`, and may own weights, which are trained and saved with the model's. If its constructor
    takes `encoder_width`, `predictor_width` or `vocabulary`, the objective fills them in. `rnnt.testing.check_loss`
    checks the contract.
    """

    def call(
        self, encoded: Padded, predicted: tf.Tensor, labels: Padded, joiner: Joiner, context: Context
    ) -> tuple[tf.Tensor, Terms]:
        """Computes the loss of each utterance of a batch. Neither padding nor other rows may change a row's loss.

        Args:
            encoded: [B, T, D] the encoder's output. A filler row has no frames and no labels; its loss must be finite.
            predicted: [B, U+1, D] the predictor's output after each prefix of the labels, the empty one first.
            labels: [B, U] int32 token ids, without blanks.
            joiner: The model's joint network. The loss calls it on the cells that it needs, usually by `joint_scores`.
            context: Whether this is training, the step, and the source of random keys.

        Returns:
            The [B] float32 loss, neither reduced nor scaled, and named [B] float32 terms to log.
        """
        raise NotImplementedError


def build_loss(loss: Callable[..., Loss], encoder_width: int, predictor_width: int, vocabulary: int) -> Loss:
    """Builds a loss, passing its constructor those of the model's sizes that it takes.

    Args:
        loss: A subclass of `Loss`, or a function that returns an instance.
        encoder_width: The last dimension of the encoder's output.
        predictor_width: The last dimension of the predictor's output.
        vocabulary: The number of tokens, with the blank.
    """
    return build_with(loss, encoder_width=encoder_width, predictor_width=predictor_width, vocabulary=vocabulary)
