"""Depthwise convolution over time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.models.layers import latest, scaled_uniform
from rnnt.module import Module
from rnnt.ops.devices import device_type
from rnnt.ops.graph import custom_gradient


class _Route(NamedTuple):
    """A reordering of rows. An index just past the last row stands for zeros."""

    forth: tf.Tensor
    back: tf.Tensor


class Tiling(NamedTuple):
    """How a batch's valid frames get onto one long track, with zeros between utterances, and off it again."""

    onto: _Route
    off: _Route
    mask: tf.Tensor


class DepthwiseConv(Module):
    """One filter per channel. A CPU trains it as products with banded matrices, a tile of frames at a time.

    The gradient of TensorFlow's own op, which serves everywhere else, takes many times longer there.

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
        self._tile = 16 * max(-(-(kernel_size - 1) // 16), 1)
        taps = np.arange(2 * self._tile)[:, None] - np.arange(self._tile)
        self._bands = (np.arange(kernel_size)[:, None] == taps.ravel()).astype(np.float32)

    def tiling(self, mask: tf.Tensor) -> Tiling:
        """For a batch whose valid frames are marked in [B, T] `mask`. All layers of one pass can share it."""
        batch, frames = tf.shape(mask)[0], tf.shape(mask)[1]
        pitch, count = frames + self._gap, batch * frames
        length = ((batch * pitch + self._tile - 1) // self._tile + 1) * self._tile
        rows = tf.where(mask, tf.reshape(tf.range(count), [batch, frames]), count)
        track = tf.reshape(tf.pad(rows, [[0, 0], [0, self._gap]], constant_values=count), [-1])
        places = tf.range(batch)[:, None] * pitch + tf.range(frames)

        def route(start: int, size: tf.Tensor) -> _Route:
            forth = tf.pad(track, [[start, size - batch * pitch - start]], constant_values=count)
            return _Route(forth, tf.reshape(tf.where(mask, places + start, size), [-1]))

        return Tiling(route(self._before, length), _Route(*route(0, length - self._tile)[::-1]), mask)

    def call(self, x: tf.Tensor, tiling: Tiling, training: bool = True) -> tf.Tensor:
        """Filters the utterances whose frames are the rows of [B * T, D] `x`. The padding counts as zeros."""
        (width, size), tile = self.kernel.shape, self._tile
        if not training or device_type() != "CPU":
            rows = tf.reshape(x, [tf.shape(tiling.mask)[0], -1, width])
            x = tf.where(tiling.mask[..., None], rows, tf.zeros((), x.dtype))
            return self._filter(tf.pad(x, [[0, 0], [self._before, size - 1 - self._before], [0, 0]]))
        tiles = tf.reshape(tf.transpose(_reorder(x, tiling.onto)), [width, -1, tile])
        bands = tf.reshape(self.cast(tf.matmul(self.kernel, self._bands)), [width, 2 * tile, tile])
        return _reorder(tf.transpose(tf.reshape(_with_next_tile(tiles) @ bands, [width, -1])), tiling.off)

    def step(self, x: tf.Tensor, past: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A causal filter on [B * T, D] `x`, which follows the [B, kernel size - 1, D] frames `past`."""
        width, size = self.kernel.shape
        joined = tf.concat([past, tf.reshape(x, [tf.shape(past)[0], -1, width])], axis=1)
        return self._filter(joined), latest(joined, size - 1)

    def _filter(self, x: tf.Tensor) -> tf.Tensor:
        """[B, T + kernel size - 1, D] to [B * T, D]."""
        kernel = self.cast(tf.transpose(self.kernel))[None, :, :, None]
        return tf.reshape(tf.nn.depthwise_conv2d(x[:, None], kernel, [1, 1, 1, 1], "VALID"), [-1, x.shape[2]])


def _reorder(x: tf.Tensor, route: _Route) -> tf.Tensor:
    """No row is read twice, so the gradient is a gather too, rather than a scatter."""

    def take(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.concat([rows, tf.zeros([1, x.shape[1]], x.dtype)], axis=0), indices)

    @custom_gradient
    def differentiable(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return take(x, route.forth), lambda upstream: take(upstream, route.back)

    return differentiable(x)


def _with_next_tile(tiles: tf.Tensor) -> tf.Tensor:
    """[D, tiles, tile] to [D, tiles - 1, 2 * tile]: a tile's outputs reach into the next one."""
    return tf.concat([tf.split(tiles, [-1, 1], axis=1)[0], tf.split(tiles, [1, -1], axis=1)[1]], axis=2)
