"""Connectionist temporal classification (Graves et al. 2006) on the encoder's output."""

from collections.abc import Callable

import gin
import tensorflow as tf

from rnnt.config.validation import checked
from rnnt.losses.base import Loss, Terms
from rnnt.losses.lattice import IMPOSSIBLE, sum_paths
from rnnt.models.base import Joiner
from rnnt.models.layers import TokenLogits
from rnnt.ops.graph import custom_gradient
from rnnt.structs import BLANK, Context, Padded


@gin.register
@checked
class CtcLoss(Loss):
    """The CTC loss of a linear head on the encoder. As an auxiliary loss it helps training on small corpora converge.

    `TransducerObjective.ctc_weight` adds it. A row with too few frames for its labels gets a loss of 0. The logged term
    `ctc_unalignable` is the fraction of such rows.

    Args:
        encoder_width: The last dimension of the encoder's output. The objective fills it in.
        vocabulary: The number of tokens, with the blank. The objective fills it in.
    """

    def __init__(self, encoder_width: int, vocabulary: int) -> None:
        super().__init__("ctc_loss")
        self.to_logits = TokenLogits("to_logits", encoder_width, vocabulary)

    def call(
        self, encoded: Padded, predicted: tf.Tensor, labels: Padded, joiner: Joiner, context: Context
    ) -> tuple[tf.Tensor, Terms]:
        """Returns the [B] loss, and the terms `ctc` and `ctc_unalignable`. See `Loss.call`."""
        log_probs = tf.nn.log_softmax(tf.cast(self.to_logits(encoded.zeroed()), tf.float32))
        loss = ctc_loss(Padded(log_probs, encoded.lengths), labels)
        unalignable = tf.math.is_inf(loss)
        loss = tf.where(unalignable, 0.0, loss)
        return loss, {"ctc": loss, "ctc_unalignable": tf.cast(unalignable, tf.float32)}


def ctc_loss(log_probs: Padded, labels: Padded) -> tf.Tensor:
    """Computes minus the log-probability of each transcript under CTC.

    Args:
        log_probs: [B, T, V] float32 log-probabilities, with the blank at 0.
        labels: [B, U] int32 token ids.

    Returns:
        [B] float32, differentiable in `log_probs`. It is infinite for a row that has no alignment.
    """
    ids = tf.pad(labels.zeroed(), [[0, 0], [0, 1]], constant_values=BLANK)
    states = tf.reshape(tf.stack([tf.fill(tf.shape(ids), BLANK), ids], axis=-1), [tf.shape(ids)[0], -1])
    position = tf.range(tf.shape(states)[1])
    last = 2 * labels.lengths[:, None]
    may_skip_into = tf.not_equal(states, tf.roll(states, 2, axis=1)) & tf.not_equal(states, BLANK)

    @custom_gradient
    def differentiable(emissions: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        entering = tf.where(log_probs.mask()[..., None] & (position <= last)[:, None], emissions, IMPOSSIBLE)
        entering = tf.pad(tf.transpose(entering, [1, 0, 2]), [[0, 1], [0, 0], [0, 0]], constant_values=IMPOSSIBLE)
        by_target = [entering, entering, tf.where(may_skip_into, entering, IMPOSSIBLE)]
        arcs = [
            tf.pad(scores, [[0, 0], [0, 0], [0, hop]], constant_values=IMPOSSIBLE)[..., hop:]
            for hop, scores in enumerate(by_target)
        ]
        final = tf.equal(position, last) | tf.equal(position, last - 1)
        total, posteriors = sum_paths(arcs, [(1, 0), (1, 1), (1, 2)], log_probs.lengths, final)
        occupancy = tf.add_n([tf.roll(posterior, hop, axis=2) for hop, posterior in enumerate(posteriors)])
        return -total, lambda upstream: -upstream[:, None, None] * tf.transpose(occupancy[:-1], [1, 0, 2])

    return differentiable(tf.gather(log_probs.values, states, axis=2, batch_dims=1))
