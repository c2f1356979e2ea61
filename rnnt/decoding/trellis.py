"""The record of a beam search, from which its hypotheses are read back. So no step has to copy any tokens."""

import math
from typing import NamedTuple

import tensorflow as tf

from rnnt.decoding.search import SearchResults
from rnnt.structs import BLANK


class Step(NamedTuple):
    """[B, K] each: how the hypothesis in each slot came about. Whole numbers are int64."""

    parent: tf.Tensor
    """Its slot one step earlier."""
    token: tf.Tensor
    frame: tf.Tensor
    """On which the token was emitted."""
    log_prob: tf.Tensor
    """The model's, of that token."""
    duration: tf.Tensor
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
        zeros = tf.zeros_like(final_score, tf.int64)
        start = Step(zeros, zeros + BLANK, zeros, tf.zeros_like(final_score), zeros, final_score)
        arrays = (tf.TensorArray(x.dtype, most_steps + 1, clear_after_read=False).write(0, x) for x in start)
        return cls(tf.constant(0), Step(*arrays))

    def append(self, step: Step) -> "Trellis":
        arrays = (array.write(self.last + 1, part) for array, part in zip(self.steps, step, strict=True))
        return Trellis(self.last + 1, Step(*arrays))

    def best(self, count: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Finds the `count` best hypotheses that ever finished, even if they lost their slots later.

        Returns:
            [B, N] each: their scores, the steps at which they finished, and their slots then.
        """
        finals = _batch_first(self.steps.final_score)
        length, size = tf.shape(finals)[1], finals.shape[2]
        finals = tf.where((tf.range(length)[:, None] <= self.last) & (finals > -math.inf), finals, -math.inf)
        scores, where = tf.math.top_k(tf.reshape(finals, [-1, length * size]), count)
        where = tf.cast(where, tf.int64)
        return scores, where // size, where % size

    def labels(
        self, scores: tf.Tensor, ends: tf.Tensor, slots: tf.Tensor, most_labels: tf.Tensor
    ) -> tuple[SearchResults, tf.Tensor]:
        """Reads back the hypotheses that lay in the [B, N] `slots` at the [B, N] steps `ends`.

        Returns:
            The labels that they gained since step 0, of which there are none where `scores` is -inf; and the [B, N]
            slots in which they started.
        """
        ends *= tf.cast(scores > -math.inf, tf.int64)
        path, origins = self._trace(ends, slots)

        def along_path(array: tf.TensorArray) -> tf.Tensor:
            return tf.transpose(tf.gather(_batch_first(array), path, batch_dims=2), [0, 2, 1])

        steps = tf.cast(tf.range(tf.shape(path)[1]), tf.int64)
        is_label = tf.not_equal(along_path(self.steps.token), BLANK) & (steps <= ends[..., None])
        order = tf.math.top_k(tf.where(is_label, -tf.cast(steps, tf.float32), -math.inf), most_labels).indices
        tokens, frames, log_probs, durations = (
            tf.gather(tf.where(is_label, values, tf.zeros((), values.dtype)), order, batch_dims=2)
            for values in map(along_path, self.steps[1:5])
        )
        lengths = tf.reduce_sum(tf.cast(is_label, tf.int64), 2)
        tokens, lengths, frames, durations = (tf.cast(x, tf.int32) for x in (tokens, lengths, frames, durations))
        return SearchResults(tokens, lengths, frames, log_probs, durations, scores), origins

    def _trace(self, ends: tf.Tensor, slots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The [B, steps, N] slots on the way to `slots` at the steps `ends`, and the [B, N] slots before step 1."""

        def body(step: tf.Tensor, slots: tf.Tensor, path: tf.TensorArray) -> tuple:
            parents = tf.gather(self.steps.parent.read(step), slots, batch_dims=1)
            earlier = tf.where(tf.cast(step, tf.int64) <= ends, parents, slots)
            return step - 1, tf.ensure_shape(earlier, slots.shape), path.write(step, slots)

        path = tf.TensorArray(tf.int64, self.steps.parent.size()).write(0, slots)
        _, origins, path = tf.while_loop(lambda step, *_: step > 0, body, (self.last, slots, path))
        return _batch_first(path), origins


def _batch_first(array: tf.TensorArray) -> tf.Tensor:
    return tf.transpose(array.stack(), [1, 0, 2])
