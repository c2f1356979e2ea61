"""Changes to a lattice's arcs, in training only, that favour some alignments over others."""

import dataclasses
from collections.abc import Callable, Sequence

import gin
import tensorflow as tf

from rnnt.config.ranges import NonNegative
from rnnt.config.validation import checked
from rnnt.losses.lattice import LatticeScores, Moves, lattice_scores, never_negative
from rnnt.structs import Context

Regularizer = Callable[[tf.Tensor, tf.Tensor, Moves], tf.Tensor]
"""From [B, T, U+1, K] arcs, [B] valid frames and the K moves, to other arcs."""


@gin.register
@checked
@dataclasses.dataclass
class FastEmit:
    """Makes a streaming model emit sooner, by scaling up the gradient of label arcs (Yu et al. 2021).

    The loss's value is unchanged.

    Attributes:
        weight: The paper's lambda: each label arc's gradient is multiplied by 1 + `weight`.
    """

    weight: NonNegative = 0.01

    def __call__(self, arcs: tf.Tensor, frames: tf.Tensor, moves: Moves) -> tf.Tensor:
        """Returns new [B, T, U+1, K] log-scores, given the old ones, [B] counts of valid frames and the K moves."""
        return arcs + self.weight * _is_label(moves) * (arcs - tf.stop_gradient(arcs))


@gin.register
@checked
@dataclasses.dataclass
class DelayPenalty:
    """Makes a streaming model emit sooner, by favouring alignments with early labels (Kang et al. 2023).

    The loss can then be negative.

    Attributes:
        weight: Added to a label arc's log-score for each frame that it lies before the utterance's middle, and
            subtracted for each frame after it.
    """

    weight: float = 0.005

    def __call__(self, arcs: tf.Tensor, frames: tf.Tensor, moves: Moves) -> tf.Tensor:
        """Returns new [B, T, U+1, K] log-scores, given the old ones, [B] counts of valid frames and the K moves."""
        middle = tf.cast(frames - 1, tf.float32)[:, None] / 2
        early = middle - tf.cast(tf.range(tf.shape(arcs)[1]), tf.float32)
        return arcs + self.weight * early[:, :, None, None] * _is_label(moves)


@gin.register
@checked
@dataclasses.dataclass
class StepPenalty:
    """Makes a TDT model prefer long durations, by a cost for each arc: the TDT paper's logit under-normalisation.

    Attributes:
        weight: The paper's sigma, which is subtracted from every arc's log-score.
    """

    weight: float = 0.05

    def __call__(self, arcs: tf.Tensor, frames: tf.Tensor, moves: Moves) -> tf.Tensor:
        """Returns new [B, T, U+1, K] log-scores, given the old ones, [B] counts of valid frames and the K moves."""
        return arcs - self.weight


def regularized_scores(
    regularizers: Sequence[Regularizer],
    arcs: tf.Tensor,
    frames: tf.Tensor,
    labels: tf.Tensor,
    moves: Moves,
    context: Context,
) -> LatticeScores:
    """Calls `lattice_scores`, in training after the regularizers. Only a regularizer can make the loss negative.

    Args:
        regularizers: Applied to `arcs` in order.
        arcs: [B, T, U+1, K] log-probabilities.
        frames: [B] int32, the number of valid frames in each row.
        labels: [B] int32, the number of valid labels in each row.
        moves: The (frames, labels) that each of the K kinds of arc advances.
        context: Says whether this is training.
    """
    if not regularizers or not context.training:
        scores = lattice_scores(arcs, frames, labels, moves)
        return scores._replace(loss=never_negative(scores.loss))
    for regularizer in regularizers:
        arcs = regularizer(arcs, frames, moves)
    return lattice_scores(arcs, frames, labels, moves)


def _is_label(moves: Moves) -> tf.Tensor:
    return tf.constant([float(labels) for _, labels in moves])
