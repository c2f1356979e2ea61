"""The transducer loss (Graves 2012) over the whole lattice."""

from collections.abc import Sequence

import gin
import tensorflow as tf

from rnnt.config.ranges import Count
from rnnt.config.validation import checked
from rnnt.losses.base import Loss, Terms
from rnnt.losses.fused import joint_scores
from rnnt.losses.lattice import lattice_scores, never_negative
from rnnt.losses.regularizers import Regularizer, regularized_scores
from rnnt.models.base import Joiner
from rnnt.structs import Context, Padded


@gin.register
@checked
class ExactLoss(Loss):
    """The transducer loss: minus the log-probability of the transcript, summed over all alignments.

    It is fused with the joiner, so the [B, T, U+1, V] logits never exist at once. It works with every joiner.

    Args:
        block_size: Lattice cells that go through the joiner at a time; by default chosen for the device. It changes
            memory and speed, and the result only by rounding.
        regularizers: Such as `[@FastEmit()]`. They act in training only.
    """

    def __init__(self, block_size: Count | None = None, regularizers: Sequence[Regularizer] = ()) -> None:
        super().__init__("exact_loss")
        self.block_size = block_size
        self.regularizers = tuple(regularizers)

    def call(
        self, encoded: Padded, predicted: tf.Tensor, labels: Padded, joiner: Joiner, context: Context
    ) -> tuple[tf.Tensor, Terms]:
        """Returns the [B] loss, and the same as the term `transducer`. See `Loss.call`."""
        arcs = joint_scores(joiner, encoded, predicted, labels, context, block_size=self.block_size)
        loss = regularized_scores(self.regularizers, arcs, encoded.lengths, labels.lengths, joiner.moves, context).loss
        return loss, {"transducer": loss}


def rnnt_loss(
    logits: tf.Tensor, labels: tf.Tensor, logit_lengths: tf.Tensor, label_lengths: tf.Tensor, blank: int = 0
) -> tf.Tensor:
    """Computes minus the log-probability of each transcript from the joiner's logits, for any TensorFlow model.

    Args:
        logits: [B, T, U+1, V] unnormalised, of any float type. The padding may hold anything.
        labels: [B, U] token ids.
        logit_lengths: [B] valid frames, from 1 to T.
        label_lengths: [B] valid labels, from 0 to U.
        blank: The blank's id; a negative one counts from the end.

    Returns:
        [B] float32, not reduced, and differentiable in `logits`.

    Raises:
        ValueError: If shapes, lengths and ids contradict each other. Values that are known only when a graph runs
            raise `tf.errors.InvalidArgumentError` then; under XLA, which drops assertions, their rows' loss is NaN.
    """
    logits = tf.cast(tf.convert_to_tensor(logits), tf.float32)
    labels = tf.cast(labels, tf.int32)
    frames = tf.cast(logit_lengths, tf.int32)
    counts = tf.cast(label_lengths, tf.int32)
    _check_shapes(logits, labels, frames, counts, blank)
    blank_id = blank % tf.shape(logits)[3]
    targets = Padded(labels, counts)
    is_valid_row = _check_values(logits, targets, frames, blank_id)

    t = tf.range(tf.shape(logits)[1])[:, None]
    u = tf.range(tf.shape(logits)[2])
    valid = (t < frames[:, None, None]) & (u <= counts[:, None, None])
    log_probs = tf.nn.log_softmax(tf.where(valid[..., None], logits, 0.0))
    next_labels = tf.broadcast_to(tf.pad(targets.zeroed(), [[0, 0], [0, 1]])[:, None], tf.shape(valid))
    tokens = tf.stack([tf.fill(tf.shape(valid), blank_id), next_labels], axis=-1)
    loss = lattice_scores(tf.gather(log_probs, tokens, batch_dims=3), frames, counts).loss
    return tf.where(is_valid_row, never_negative(loss), float("nan"))


def _check_shapes(logits: tf.Tensor, labels: tf.Tensor, frames: tf.Tensor, counts: tf.Tensor, blank: int) -> None:
    shapes = [logits.shape, labels.shape, frames.shape, counts.shape]
    if (
        [shape.rank for shape in shapes] != [4, 2, 1, 1]
        or len({shape[0] for shape in shapes} - {None}) > 1
        or (None not in (logits.shape[2], labels.shape[1]) and logits.shape[2] != labels.shape[1] + 1)
    ):
        raise ValueError(
            "rnnt_loss needs logits [B, T, U+1, V], labels [B, U], logit_lengths [B] and label_lengths [B], "
            f"but their shapes are {', '.join(map(str, shapes))}."
        )
    if logits.shape[3] is not None and not -logits.shape[3] <= blank < logits.shape[3]:
        raise ValueError(f"rnnt_loss: blank is {blank}, but the logits have only {logits.shape[3]} tokens.")


def _check_values(logits: tf.Tensor, labels: Padded, frames: tf.Tensor, blank: tf.Tensor) -> tf.Tensor:
    """[B] true for the rows that pass every check."""
    _, length, positions, vocabulary = tf.unstack(tf.shape(logits))
    ids, counts = labels
    known = (ids >= 0) & (ids < vocabulary) & tf.not_equal(ids, blank)
    checks = [
        ((frames >= 1) & (frames <= length), "logit_lengths must be from 1 to T, the logits' second axis", frames),
        ((counts >= 0) & (counts < positions), "label_lengths must be from 0 to U, the labels' second axis", counts),
        (tf.reduce_all(known | ~labels.mask(), axis=1), "labels must be from 0 to V-1, and not the blank", ids),
    ]
    for passed, rule, values in checks:
        if not tf.executing_eagerly():
            tf.debugging.Assert(tf.reduce_all(passed), [f"rnnt_loss: {rule}, but they are", values], summarize=32)
        elif not tf.reduce_all(passed):
            row = int(tf.argmin(tf.cast(passed, tf.int32)))
            raise ValueError(f"rnnt_loss: {rule}, but row {row} has {values[row]} with logits of shape {logits.shape}.")
    return tf.reduce_all([passed for passed, _, _ in checks], axis=0)
