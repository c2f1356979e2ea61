"""The record of a beam search, from which its hypotheses are read back. So no step has to copy any tokens."""

import math
from typing import NamedTuple

import tensorflow as tf

from rnnt.decoding.search import Hypotheses
from rnnt.structs import BLANK


class Step(NamedTuple):
    """[B, K] each: how the hypothesis in each slot came about."""

    parent: tf.Tensor
    """Its slot one step earlier."""
    token: tf.Tensor
    log_prob: tf.Tensor
    """The model's, of that token."""
    final_score: tf.Tensor
    """Its score if this step finished it, else -inf."""


class Trellis(NamedTuple):
    """A loop variable that holds the steps so far. Step 0 stands for the start."""

    last: tf.Tensor
    steps: Step
    """A `TensorArray` in each field."""

    @classmethod
    def begin(cls, final_score: tf.Tensor, most_steps: tf.Tensor) -> "Trellis":
        """Takes the [B, K] scores of the hypotheses that are finished from the start, for want of frames."""
        zeros = tf.zeros_like(final_score, tf.int32)
        start = Step(zeros, zeros + BLANK, tf.zeros_like(final_score), final_score)
        return cls(tf.constant(0), Step(*(tf.TensorArray(x.dtype, most_steps + 1).write(0, x) for x in start)))

    def append(self, step: Step) -> "Trellis":
        arrays = (array.write(self.last + 1, part) for array, part in zip(self.steps, step, strict=True))
        return Trellis(self.last + 1, Step(*arrays))

    def best(self, count: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Finds the `count` best hypotheses that ever finished, even if they lost their slots later.

        Returns:
            [B, N] each: their scores, the steps at which they finished, and their slots then.
        """
        finals = _batch_first(self.steps.final_score)
        batch, length, size = tf.unstack(tf.shape(finals))
        finals = tf.where((tf.range(length)[:, None] <= self.last) & (finals > -math.inf), finals, -math.inf)
        scores, where = tf.math.top_k(tf.reshape(finals, [batch, length * size]), count)
        return scores, where // size, where % size

    def labels(self, ends: tf.Tensor, slots: tf.Tensor, most_labels: tf.Tensor) -> tuple[Hypotheses, tf.Tensor]:
        """Reads back the hypotheses that lay in the [B, N] `slots` at the [B, N] steps `ends`.

        Returns:
            The labels that they gained since step 0, with [B, N, ...] fields and frames that count from where each
            stood then; and the [B, N] slots in which they started.
        """
        path, origins = self._trace(_batch_first(self.steps.parent), ends, slots)
        tokens, log_probs = (
            tf.transpose(tf.gather(_batch_first(array), path, batch_dims=2), [0, 2, 1])
            for array in (self.steps.token, self.steps.log_prob)
        )
        tokens = tf.where(tf.range(tf.shape(tokens)[2]) <= ends[..., None], tokens, BLANK)
        return _labels(tokens, log_probs, most_labels), origins

    def _trace(self, parents: tf.Tensor, ends: tf.Tensor, slots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The [B, steps, N] slots on the way to `slots` at the steps `ends`, and the [B, N] slots before step 1."""

        def body(step: tf.Tensor, slots: tf.Tensor, path: tf.TensorArray) -> tuple:
            earlier = tf.where(step <= ends, tf.gather(tf.gather(parents, step, axis=1), slots, batch_dims=1), slots)
            return step - 1, tf.ensure_shape(earlier, slots.shape), path.write(step, slots)

        path = tf.TensorArray(tf.int32, tf.shape(parents)[1]).write(0, slots)
        _, origins, path = tf.while_loop(lambda step, *_: step > 0, body, (self.last, slots, path))
        return _batch_first(path), origins


def _batch_first(array: tf.TensorArray) -> tf.Tensor:
    return tf.transpose(array.stack(), [1, 0, 2])


def _labels(tokens: tf.Tensor, log_probs: tf.Tensor, width: tf.Tensor) -> Hypotheses:
    """Drops the blanks from [B, N, steps] alignments. A label's frame is the number of blanks before it."""
    blank = tf.cast(tf.equal(tokens, BLANK), tf.int32)
    frames = tf.cumsum(blank, 2) - 1  # Step 0 holds a blank too.
    order = tf.argsort(blank * tf.shape(tokens)[2] + tf.range(tf.shape(tokens)[2]))[..., :width]
    tokens, frames, log_probs = (tf.gather(x, order, batch_dims=2) for x in (tokens, frames, log_probs))
    real = tf.not_equal(tokens, BLANK)
    lengths = tf.math.count_nonzero(real, 2, dtype=tf.int32)
    return Hypotheses(tokens, lengths, tf.where(real, frames, 0), tf.where(real, log_probs, 0.0))
