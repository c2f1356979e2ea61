"""Depthwise convolution over time."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.models.layers import latest, scaled_uniform
from rnnt.module import Module
from rnnt.ops.devices import device_type


class Tiling(NamedTuple):
    """How a batch's valid frames get onto one long track, with zeros between utterances, and off it again.

    Attributes:
        onto: For each place on the track, a row of the batch. An index just past the last row stands for zeros.
        off: For each of the batch's B * T rows, a place on the filtered track, likewise.
        mask: [B, T] true on valid frames.
    """

    onto: tf.Tensor
    off: tf.Tensor
    mask: tf.Tensor


class DepthwiseConv(Module):
    """One filter per channel. A CPU trains it as products with banded matrices, a tile of frames at a time.

    The gradient of TensorFlow's own op, which serves everywhere else, is slower there.

    Args:
        name: The layer's name.
        width: The number of channels.
        kernel_size: In frames.
        before: How many frames into the past the filter reaches; by default it is centred.
    """

    def __init__(self, name: str, width: int, kernel_size: int, before: int | None = None) -> None:
        super().__init__(name)
        self.kernel = self.parameter("kernel", [width, kernel_size], scaled_uniform(kernel_size))
        self._before = kernel_size // 2 if before is None else before
        self._gap = max(self._before, kernel_size - 1 - self._before)
        self._tile = 16 * max(math.ceil((kernel_size - 1) / 16), 1)
        taps = np.arange(2 * self._tile)[:, None] - np.arange(self._tile)
        self._bands = (np.arange(kernel_size)[:, None] == taps.ravel()).astype(np.float32)

    def tiling(self, mask: tf.Tensor) -> Tiling:
        """For a batch whose valid frames are marked in [B, T] `mask`. All layers of one pass can share it."""
        batch = tf.shape(mask)[0]
        frames = tf.shape(mask)[1]
        count = batch * frames
        pitch = frames + self._gap
        filtered_length = (batch * pitch + self._tile - 1) // self._tile * self._tile
        after = filtered_length + self._tile - batch * pitch - self._before

        rows = tf.where(mask, tf.reshape(tf.range(count), [batch, frames]), count)
        track = tf.reshape(tf.pad(rows, [[0, 0], [0, self._gap]], constant_values=count), [-1])
        onto = tf.pad(track, [[self._before, after]], constant_values=count)
        places = tf.range(batch)[:, None] * pitch + tf.range(frames)
        off = tf.reshape(tf.where(mask, places, filtered_length), [-1])
        return Tiling(onto, off, mask)

    def call(self, x: tf.Tensor, tiling: Tiling, training: bool = True) -> tf.Tensor:
        """Filters the utterances whose frames are the rows of [B * T, D] `x`. The padding counts as zeros."""
        width, size = self.kernel.shape
        if not training or device_type() != "CPU":
            rows = tf.reshape(x, [tf.shape(tiling.mask)[0], -1, width])
            x = tf.where(tiling.mask[..., None], rows, tf.zeros((), x.dtype))
            return self._filter(tf.pad(x, [[0, 0], [self._before, size - 1 - self._before], [0, 0]]))
        tiles = tf.reshape(tf.transpose(_reorder(x, tiling.onto)), [width, -1, self._tile])
        bands = tf.reshape(self.cast(tf.matmul(self.kernel, self._bands)), [width, 2 * self._tile, self._tile])
        filtered = tf.reshape(_with_next_tile(tiles) @ bands, [width, -1])
        return _reorder(tf.transpose(filtered), tiling.off)

    def step(self, x: tf.Tensor, past: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A causal filter on [B * T, D] `x`, which follows the [B, kernel size - 1, D] frames `past`."""
        width, size = self.kernel.shape
        joined = tf.concat([past, tf.reshape(x, [tf.shape(past)[0], -1, width])], axis=1)
        return self._filter(joined), latest(joined, size - 1)

    def _filter(self, x: tf.Tensor) -> tf.Tensor:
        """[B, T + kernel size - 1, D] to [B * T, D]."""
        kernel = self.cast(tf.transpose(self.kernel))[None, :, :, None]
        filtered = tf.nn.depthwise_conv2d(x[:, None], kernel, [1, 1, 1, 1], "VALID")
        return tf.reshape(filtered, [-1, x.shape[2]])


def _reorder(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    zeros = tf.zeros([1, rows.shape[1]], rows.dtype)
    return tf.gather(tf.concat([rows, zeros], axis=0), indices)


def _with_next_tile(tiles: tf.Tensor) -> tf.Tensor:
    """[D, tiles, tile] to [D, tiles - 1, 2 * tile]: a tile's outputs reach into the next one."""
    own, _ = tf.split(tiles, [-1, 1], axis=1)
    _, following = tf.split(tiles, [1, -1], axis=1)
    return tf.concat([own, following], axis=2)
