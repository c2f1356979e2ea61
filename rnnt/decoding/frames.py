"""Projected encoder frames, as a search's loop reads them."""

from typing import NamedTuple

import tensorflow as tf


class Frames(NamedTuple):
    """The frames of B utterances in one matrix. Whole numbers are int64, which stays in a GPU's memory."""

    values: tf.Tensor
    """[B * (T + 1), J] with a frame of zeros after each utterance's, so that even an empty batch can be read"""
    lengths: tf.Tensor
    """[B]"""
    starts: tf.Tensor
    """[B, 1] the row of each utterance's first frame"""

    @classmethod
    def of(cls, values: tf.Tensor, lengths: tf.Tensor) -> "Frames":
        """Takes [B, T, J] frames and their [B] lengths."""
        starts = tf.range(values.shape[0] or tf.shape(values)[0])[:, None] * (tf.shape(values)[1] + 1)
        flat = tf.reshape(tf.pad(values, [[0, 0], [0, 1], [0, 0]]), [-1, values.shape[2]])
        return cls(flat, tf.cast(lengths, tf.int64), tf.cast(starts, tf.int64))

    def at(self, places: tf.Tensor) -> tf.Tensor:
        """Returns the [B, K, J] frames at the [B, K] `places`. Past an utterance's end they are padding."""
        return tf.gather(self.values, self.starts + tf.minimum(places, self.lengths[:, None]))
