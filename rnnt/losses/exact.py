"""The transducer loss (Graves 2012) over the whole lattice."""

from collections.abc import Sequence

import gin
import tensorflow as tf

from rnnt.losses.base import Loss, Terms
from rnnt.losses.fused import joint_scores
from rnnt.losses.regularizers import Regularizer, regularized_scores
from rnnt.models.base import Joiner
from rnnt.structs import Context, Padded


@gin.register
class ExactLoss(Loss):
    """The transducer loss: minus the log-probability of the transcript, summed over all alignments.

    It is fused with the joiner, so the [B, T, U+1, V] logits never exist at once. It works with every joiner.

    Args:
        block_size: Lattice cells that go through the joiner at a time; by default chosen for the device. It changes
            memory and speed, and the result only by rounding.
        regularizers: Such as `[@FastEmit()]`. They act in training only.
    """

    def __init__(self, block_size: int | None = None, regularizers: Sequence[Regularizer] = ()) -> None:
        super().__init__("exact_loss")
        self.block_size, self.regularizers = block_size, tuple(regularizers)

    def call(
        self, encoded: Padded, predicted: tf.Tensor, labels: Padded, joiner: Joiner, context: Context
    ) -> tuple[tf.Tensor, Terms]:
        """Returns the [B] loss, and the same as the term `transducer`. See `Loss.call`."""
        arcs = joint_scores(joiner, encoded, predicted, labels, context, block_size=self.block_size)
        loss = regularized_scores(self.regularizers, arcs, encoded.lengths, labels.lengths, joiner.moves, context).loss
        return loss, {"transducer": loss}
