"""Multi-head self-attention with relative or rotary positions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.models.layers import Linear, latest
from rnnt.module import Module
from rnnt.ops.devices import device_type
from rnnt.ops.graph import custom_gradient

_POSITIONS = ("relative", "rotary")
_HIDDEN = -1e4  # Fits float16, and leaves a row that sees nothing finite.
_SHIFT_FROM_WIDTH = 512


class View(NamedTuple):
    """What all attention layers of one pass share. T queries attend to the S keys that end with them."""

    shape: tf.Tensor
    """(B, T, heads, head width)"""
    key_shape: tf.Tensor
    """(B, S, heads, head width)"""
    bias: tf.Tensor
    """[heads, B, T, S] added to the scores"""
    query_turn: tuple[tf.Tensor, tf.Tensor]
    """[T, D] each: a vector times the first, plus itself with swapped halves times the second, has its position"""
    key_turn: tuple[tf.Tensor, tf.Tensor]
    """[S, D] each, likewise"""
    codes: tf.Tensor
    """[S, D] the sines, then the cosines, of each position; in a wide layer [S + T, D], of distances S - 1 to -T"""
    folding: tuple[tf.Tensor, ...] = ()
    """If the codes and turns have only D' < D numbers: [D, D'] from weights of a whole code to weights of these, and
    the same with swapped halves"""


class Memory(NamedTuple):
    """[B, history, D] each: the keys and values of the frames before a chunk."""

    keys: tf.Tensor
    values: tf.Tensor


class SelfAttention(Module):
    """Self-attention that knows only the distance between two frames, so it serves any length.

    Args:
        positions: "relative" is Transformer-XL's scheme (Dai et al. 2019), as in the Conformer.
            "rotary" turns queries and keys (Su et al. 2021); it is cheaper.
        output_gain: The standard deviation that the outputs start with.
        biases: Whether the value and output projections have any.
    """

    def __init__(
        self, name: str, width: int, heads: int, positions: str, output_gain: float = 1.0, biases: bool = True
    ) -> None:
        super().__init__(name)
        if positions not in _POSITIONS:
            raise UserError(f"Attention positions are {positions!r}; choose one of {_POSITIONS}.")
        if width % (2 * heads):
            raise UserError(f"A width of {width} does not give {heads} heads an even width each. Change either.")
        self.width, self.heads, self.head_width, self.positions = width, heads, width // heads, positions
        self.query = Linear("query", width, width)
        self.key = Linear("key", width, width, bias=False)
        self.value = Linear("value", width, width, biases)
        self.merge = Linear("merge", width, width, biases, output_gain)
        self._shifts = positions == "relative" and width >= _SHIFT_FROM_WIDTH
        if positions == "relative":
            self.distance = Linear("distance", width, width, bias=False)
            # The query's own bias serves as Transformer-XL's content bias.
            self.distance_bias = self.parameter("distance_bias", [width], "zeros")

    def view(self, mask: tf.Tensor, visible: tf.Tensor | None = None, history: int = 0, training: bool = False) -> View:
        """For a batch whose valid frames are marked in [B, S] `mask`, the first `history` of them in a `Memory`.

        Args:
            visible: [T, S] true where a frame may attend to another; by default everywhere.
            training: Allows a CPU shorter codes, whose width depends on S, as no export's may. The scores are the same.
        """
        batch, keys = tf.shape(mask)[0], tf.shape(mask)[1]
        allowed = mask[:, None] if visible is None else mask[:, None] & visible
        width = self.width if self.positions == "relative" else self.head_width
        speeds = (10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
        folding: tuple[tf.Tensor, ...] = ()
        factored = self.positions == "relative" and not self._shifts
        if training and factored and len(speeds) >= FEWEST_WAVES and device_type() == "CPU":
            speeds, matrix = fewer_waves(speeds, keys)
            folding = self.cast(matrix), self.cast(_swap_halves(matrix))
        places = keys - 1 - tf.range(2 * keys - history) if self._shifts else tf.range(keys)
        angles = tf.cast(places, tf.float32)[:, None] * speeds
        cos, sin = self.cast(tf.cos(angles)), self.cast(tf.sin(angles))
        signed = ([-cos, cos], [sin, sin]) if self.positions == "relative" else ([cos, cos], [-sin, sin])
        turn = tf.concat(signed[0], axis=1), tf.concat(signed[1], axis=1)
        return View(
            shape=tf.stack([batch, keys - history, self.heads, self.head_width]),
            key_shape=tf.stack([batch, keys, self.heads, self.head_width]),
            bias=tf.broadcast_to(self.cast(tf.where(allowed, 0.0, _HIDDEN)), [self.heads, batch, keys - history, keys]),
            query_turn=(turn[0][history:], turn[1][history:]),
            key_turn=turn,
            codes=tf.concat([sin, cos], axis=1),
            folding=folding,
        )

    def call(self, x: tf.Tensor, view: View) -> tf.Tensor:
        """Attends within each utterance of a batch whose frames are the rows of [B * T, D] `x`."""
        return self._attend(self.query(x), self.key(x), self.value(x), view)

    def step(self, x: tf.Tensor, view: View, memory: Memory) -> tuple[tf.Tensor, Memory]:
        """Attends to `memory` as well, and returns it as it is after these frames."""
        keys, values = (
            tf.concat([past, tf.reshape(layer(x), [view.shape[0], -1, self.width])], axis=1)
            for layer, past in zip((self.key, self.value), memory, strict=True)
        )
        history = memory.keys.shape[1]
        return self._attend(self.query(x), keys, values, view), Memory(latest(keys, history), latest(values, history))

    def _attend(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, view: View) -> tf.Tensor:
        query = _by_head(query, view.shape) * self.head_width**-0.5
        key, value = _by_head(key, view.key_shape), _by_head(value, view.key_shape)
        terms = [view.bias]
        if self.positions == "rotary":
            query = query * view.query_turn[0] + _swap_halves(query) * view.query_turn[1]
            key = key * view.key_turn[0] + _swap_halves(key) * view.key_turn[1]
        else:
            biased = tf.reshape(query, [self.heads, -1, self.head_width])
            biased += self.cast(tf.reshape(self.distance_bias, [self.heads, 1, -1]))
            terms.append(self._shifted_scores(biased, view) if self._shifts else self._factored_scores(biased, view))
        attended = _softmax_product(tf.add_n([tf.matmul(query, key, transpose_b=True), *terms]), value)
        return self.merge(tf.reshape(tf.transpose(attended, [1, 2, 0, 3]), [-1, self.width]))

    def _shifted_scores(self, query: tf.Tensor, view: View) -> tf.Tensor:
        """[heads, B, T, S] the product of each of [heads, B * T, head width] queries i with the code of i - j.

        Each query is scored against a table of all distances. Rows that are read one shorter than they were written
        then each start one distance further.
        """
        frames, keys = view.shape[1], view.key_shape[1]
        with tf.control_dependencies([query]):  # Or every layer's table would be made at once, and wait in memory.
            codes = tf.identity(view.codes)
        table = tf.transpose(tf.reshape(self.distance(codes), [-1, self.heads, self.head_width]), [1, 0, 2])
        scores = tf.reshape(tf.matmul(query, table, transpose_b=True), [-1, frames * (keys + frames)])
        scores = tf.reshape(scores[:, frames - 1 : -1], [-1, keys + frames - 1])
        return tf.reshape(scores[:, :keys], tf.shape(view.bias))

    def _factored_scores(self, query: tf.Tensor, view: View) -> tf.Tensor:
        """What `_shifted_scores` gives, in fewer passes over memory but in `heads` / 2 times the multiplications.

        The angle-difference identities split that into a factor for i and a constant one for j. One matrix product
        then takes the place of the usual table of all distances, which is twice as large and has to be shifted.
        """
        kernel, width = self.distance.matrix(), tf.shape(view.codes)[1] if view.folding else self.width
        if view.folding:
            kernels = [tf.matmul(kernel, each, transpose_a=True) for each in view.folding]
        else:
            kernels = [kernel := tf.transpose(kernel), _swap_halves(kernel)]
        by_head, by_frame = [self.heads, self.head_width, -1], tf.stack([-1, view.shape[1], width])
        straight, swapped = (tf.reshape(query @ tf.reshape(each, by_head), by_frame) for each in kernels)
        # (a, b) . (sin(i - j), cos(i - j)) = (b sin i - a cos i, a sin i + b cos i) . (sin j, cos j)
        factors = straight * view.query_turn[0] + swapped * view.query_turn[1]
        scores = tf.matmul(tf.reshape(factors, [-1, width]), view.codes, transpose_b=True)
        return tf.reshape(scores, tf.shape(view.bias))


@custom_gradient
def _softmax_product(scores: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """The softmax's gradient needs a sum over each row of scores, which equals one over the narrow output's row."""
    shares = tf.nn.softmax(scores)
    attended = shares @ value

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        to_shares = tf.matmul(upstream, value, transpose_b=True) - tf.reduce_sum(upstream * attended, -1, keepdims=True)
        return to_shares * shares, tf.matmul(shares, upstream, transpose_a=True)

    return attended, gradient


def _by_head(x: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tf.reshape(x, shape), [2, 0, 1, 3])


def _swap_halves(x: tf.Tensor) -> tf.Tensor:
    return tf.concat(tf.split(x, 2, axis=-1)[::-1], axis=-1)


_POINTS = 14
_RADIANS = 12.8  # A wave that turns no further is slow. The error is then about twice Bessel's J_28(12.8), or 6e-8.
FEWEST_WAVES = 4 * _POINTS
"""A code with fewer has too few slow ones to gain anything."""


def fewer_waves(speeds: np.ndarray, reach: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds waves that span the given ones at every distance up to `reach`.

    Args:
        speeds: [N] radians a frame, falling geometrically from 1. The last must be slow at that reach.
        reach: An int32 scalar, in frames.

    Returns:
        [M] speeds, and a [2N, 2M] matrix. It turns weights of the sines and then the cosines of `speeds` into the
        weights of those of the new speeds that have the same sum.
    """
    count = len(speeds)
    angles = (np.arange(_POINTS) + 0.5) * np.pi / (2 * _POINTS)
    degrees = np.arange(2 * _POINTS)
    # Lagrange's weights of a point and its mirror image. Their difference mixes sines, and their sum cosines. The slow
    # speeds are the same shares of the first of them, wherever that lies.
    at_speeds = np.polynomial.chebyshev.chebvander(speeds.astype(np.float64), degrees[-1])
    at_points = np.cos(degrees[:, None] * angles) * np.where(degrees, 2, 1)[:, None] / _POINTS
    mixtures = [(at_speeds[:, odd::2] @ at_points[odd::2]).astype(np.float32) for odd in (1, 0)]

    fast = tf.reduce_sum(tf.minimum(tf.maximum(reach - (_RADIANS / speeds[:-1]).astype(np.int32), 0), 1))
    kept = tf.constant(np.eye(count, dtype=np.float32))[:, :fast]
    sines, cosines = (tf.concat([kept, tf.pad(each, [[fast, 0], [0, 0]])[:count]], 1) for each in mixtures)
    nothing, old = tf.zeros_like(sines), tf.constant(speeds)
    matrix = tf.concat([tf.concat([sines, nothing], 1), tf.concat([nothing, cosines], 1)], 0)
    return tf.concat([old[:fast], old[fast] * np.cos(angles).astype(np.float32)], 0), matrix
