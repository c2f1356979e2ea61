"""Multi-head self-attention with relative or rotary positions.

Relative position scores have three forms with the same result. A wide layer shifts a table of all distances, as
Transformer-XL does. A narrow one factors them into one matrix product, since the shift's copies cost a CPU more than
the extra multiplications. In training on a CPU, it also interpolates the encoding's many low frequencies from a few.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.config.validation import checked
from rnnt.errors import UserError
from rnnt.models.layers import Linear, latest
from rnnt.module import Module
from rnnt.ops.devices import device_type
from rnnt.ops.graph import custom_gradient

Positions = Literal["relative", "rotary"]

_MASKED_SCORE = -1e4  # Fits float16, and leaves a row that sees nothing finite.
_SHIFT_FROM_WIDTH = 512

_CHEBYSHEV_NODES = 14
# A frequency is low if it turns no further over all distances. The error is then about 2 * J_28(12.8), or 6e-8.
_LOW_RADIANS = 12.8
_INTERPOLATE_FROM_WIDTH = 8 * _CHEBYSHEV_NODES  # A narrower encoding has too few low frequencies to gain anything.


class View(NamedTuple):
    """What all attention layers of one pass share. T queries attend to the S keys that end with them.

    Attributes:
        shape: (B, T, heads, head width).
        key_shape: (B, S, heads, head width).
        bias: [heads, B, T, S] added to the scores.
        query_rotation: [T, D] each. A vector times the first, plus itself with swapped halves times the second, is
            rotated to its position.
        key_rotation: [S, D] each, likewise.
        encodings: [S, D] the sines, then the cosines, of each position. In a wide layer [S + T, D], of the distances
            S - 1 to -T.
        interpolation: If encodings and rotations have only D' < D numbers: the [D, D'] matrix from weights of a whole
            encoding to weights of these, and the same with swapped halves.
    """

    shape: tf.Tensor
    key_shape: tf.Tensor
    bias: tf.Tensor
    query_rotation: tuple[tf.Tensor, tf.Tensor]
    key_rotation: tuple[tf.Tensor, tf.Tensor]
    encodings: tf.Tensor
    interpolation: tuple[tf.Tensor, ...] = ()


class Memory(NamedTuple):
    """[B, history, D] each: the keys and values of the frames before a chunk."""

    keys: tf.Tensor
    values: tf.Tensor


@checked
class SelfAttention(Module):
    """Self-attention that knows only the distance between two frames, so it serves any length.

    Args:
        positions: "relative" is Transformer-XL's scheme (Dai et al. 2019), as in the Conformer.
            "rotary" (RoPE) rotates queries and keys (Su et al. 2021); it is cheaper.
        output_gain: The standard deviation that the outputs start with.
        biases: Whether the value and output projections have any.
    """

    def __init__(
        self, name: str, width: int, heads: int, positions: Positions, output_gain: float = 1.0, biases: bool = True
    ) -> None:
        super().__init__(name)
        if width % (2 * heads):
            raise UserError(f"A width of {width} does not give {heads} heads an even width each. Change either.")
        self.width = width
        self.heads = heads
        self.head_width = width // heads
        self.positions = positions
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
            training: Lets a CPU interpolate low frequencies. The width then depends on S, as no export's may.
        """
        batch = tf.shape(mask)[0]
        keys = tf.shape(mask)[1]
        queries = keys - history
        allowed = mask[:, None] if visible is None else mask[:, None] & visible
        bias = self.cast(tf.where(allowed, 0.0, _MASKED_SCORE))

        is_relative = self.positions == "relative"
        width = self.width if is_relative else self.head_width
        frequencies = (10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
        interpolation: tuple[tf.Tensor, ...] = ()
        is_factored = is_relative and not self._shifts
        if training and is_factored and width >= _INTERPOLATE_FROM_WIDTH and device_type() == "CPU":
            frequencies, matrix = position_interpolation(frequencies, keys)
            interpolation = self.cast(matrix), self.cast(_swap_halves(matrix))

        places = keys - 1 - tf.range(keys + queries) if self._shifts else tf.range(keys)
        angles = tf.cast(places, tf.float32)[:, None] * frequencies
        cos = self.cast(tf.cos(angles))
        sin = self.cast(tf.sin(angles))
        if is_relative:
            straight = tf.concat([-cos, cos], axis=1)
            swapped = tf.concat([sin, sin], axis=1)
        else:
            straight = tf.concat([cos, cos], axis=1)
            swapped = tf.concat([-sin, sin], axis=1)
        return View(
            shape=tf.stack([batch, queries, self.heads, self.head_width]),
            key_shape=tf.stack([batch, keys, self.heads, self.head_width]),
            bias=tf.broadcast_to(bias, [self.heads, batch, queries, keys]),
            query_rotation=(straight[history:], swapped[history:]),
            key_rotation=(straight, swapped),
            encodings=tf.concat([sin, cos], axis=1),
            interpolation=interpolation,
        )

    def call(self, x: tf.Tensor, view: View) -> tf.Tensor:
        """Attends within each utterance of a batch whose frames are the rows of [B * T, D] `x`."""
        return self._attend(self.query(x), self.key(x), self.value(x), view)

    def step(self, x: tf.Tensor, view: View, memory: Memory) -> tuple[tf.Tensor, Memory]:
        """Attends to `memory` as well, and returns it as it is after these frames."""
        by_row = [view.shape[0], -1, self.width]
        keys = tf.concat([memory.keys, tf.reshape(self.key(x), by_row)], axis=1)
        values = tf.concat([memory.values, tf.reshape(self.value(x), by_row)], axis=1)
        history = memory.keys.shape[1]
        return self._attend(self.query(x), keys, values, view), Memory(latest(keys, history), latest(values, history))

    def _attend(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, view: View) -> tf.Tensor:
        query = _by_head(query, view.shape) * self.head_width**-0.5
        key = _by_head(key, view.key_shape)
        value = _by_head(value, view.key_shape)
        terms = [view.bias]
        if self.positions == "rotary":
            query = _rotate(query, view.query_rotation)
            key = _rotate(key, view.key_rotation)
        else:
            biased = tf.reshape(query, [self.heads, -1, self.head_width])
            biased += self.cast(tf.reshape(self.distance_bias, [self.heads, 1, -1]))
            terms.append(self._shifted_scores(biased, view) if self._shifts else self._factored_scores(biased, view))
        scores = tf.add_n([tf.matmul(query, key, transpose_b=True), *terms])
        attended = _softmax_product(scores, value)
        return self.merge(tf.reshape(tf.transpose(attended, [1, 2, 0, 3]), [-1, self.width]))

    def _shifted_scores(self, query: tf.Tensor, view: View) -> tf.Tensor:
        """[heads, B, T, S] the product of each of [heads, B * T, head width] queries i with the encoding of i - j.

        Each query is scored against a table of all distances. Rows that are read one shorter than they were written
        then each start one distance further.
        """
        frames = view.shape[1]
        keys = view.key_shape[1]
        with tf.control_dependencies([query]):  # Or every layer's table would be made at once, and wait in memory.
            encodings = tf.identity(view.encodings)
        table = tf.reshape(self.distance(encodings), [-1, self.heads, self.head_width])
        table = tf.transpose(table, [1, 0, 2])
        scores = tf.reshape(tf.matmul(query, table, transpose_b=True), [-1, frames * (keys + frames)])
        scores = tf.reshape(scores[:, frames - 1 : -1], [-1, keys + frames - 1])
        return tf.reshape(scores[:, :keys], tf.shape(view.bias))

    def _factored_scores(self, query: tf.Tensor, view: View) -> tf.Tensor:
        """What `_shifted_scores` gives, in fewer passes over memory but in `heads` / 2 times the multiplications.

        The angle-difference identities split that into a factor for i and a constant one for j. One matrix product
        then takes the place of the usual table of all distances, which is twice as large and has to be shifted.
        """
        kernel = self.distance.matrix()
        if view.interpolation:
            width = tf.shape(view.encodings)[1]
            kernels = [tf.matmul(kernel, each, transpose_a=True) for each in view.interpolation]
        else:
            width = self.width
            kernel = tf.transpose(kernel)
            kernels = [kernel, _swap_halves(kernel)]
        by_head = [self.heads, self.head_width, -1]
        by_frame = tf.stack([-1, view.shape[1], width])
        straight, swapped = (tf.reshape(query @ tf.reshape(each, by_head), by_frame) for each in kernels)
        # (a, b) . (sin(i - j), cos(i - j)) = (b sin i - a cos i, a sin i + b cos i) . (sin j, cos j)
        factors = straight * view.query_rotation[0] + swapped * view.query_rotation[1]
        scores = tf.matmul(tf.reshape(factors, [-1, width]), view.encodings, transpose_b=True)
        return tf.reshape(scores, tf.shape(view.bias))


@custom_gradient
def _softmax_product(scores: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """The softmax's gradient needs a sum over each row of scores, which equals one over the narrow output's row."""
    weights = tf.nn.softmax(scores)
    attended = weights @ value

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        to_weights = tf.matmul(upstream, value, transpose_b=True) - tf.reduce_sum(
            upstream * attended, -1, keepdims=True
        )
        return to_weights * weights, tf.matmul(weights, upstream, transpose_a=True)

    return attended, gradient


def _by_head(x: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tf.reshape(x, shape), [2, 0, 1, 3])


def _rotate(x: tf.Tensor, rotation: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
    return x * rotation[0] + _swap_halves(x) * rotation[1]


def _swap_halves(x: tf.Tensor) -> tf.Tensor:
    return tf.concat(tf.split(x, 2, axis=-1)[::-1], axis=-1)


def position_interpolation(frequencies: np.ndarray, reach: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Replaces the low frequencies of a sinusoidal encoding by Chebyshev nodes, from which they are interpolated.

    Args:
        frequencies: [N] radians a frame, falling geometrically from 1. The last must be low at that reach.
        reach: An int32 scalar: the largest distance, in frames.

    Returns:
        [M] frequencies, and a [2N, 2M] matrix. It turns weights of the sines and then the cosines of the old
        frequencies into weights of the new ones that have the same sum at every distance.
    """
    count = len(frequencies)
    angles = (np.arange(_CHEBYSHEV_NODES) + 0.5) * np.pi / (2 * _CHEBYSHEV_NODES)
    degrees = np.arange(2 * _CHEBYSHEV_NODES)
    # Lagrange's weights of a node and its mirror image. Their difference mixes sines, and their sum cosines. The low
    # frequencies are the same fractions of the first of them, wherever that lies.
    at_frequencies = np.polynomial.chebyshev.chebvander(frequencies.astype(np.float64), degrees[-1])
    at_nodes = np.cos(degrees[:, None] * angles) * np.where(degrees, 2, 1)[:, None] / _CHEBYSHEV_NODES

    low_up_to = (_LOW_RADIANS / frequencies[:-1]).astype(np.int32)
    high_count = tf.reduce_sum(tf.minimum(tf.maximum(reach - low_up_to, 0), 1))
    kept = tf.constant(np.eye(count, dtype=np.float32))[:, :high_count]

    def mixture(parity: int) -> tf.Tensor:
        weights = (at_frequencies[:, parity::2] @ at_nodes[parity::2]).astype(np.float32)
        return tf.concat([kept, tf.pad(weights, [[high_count, 0], [0, 0]])[:count]], 1)

    sines = mixture(parity=1)
    cosines = mixture(parity=0)
    zeros = tf.zeros_like(sines)
    matrix = tf.concat([tf.concat([sines, zeros], 1), tf.concat([zeros, cosines], 1)], 0)
    old = tf.constant(frequencies)
    nodes = old[high_count] * np.cos(angles).astype(np.float32)
    return tf.concat([old[:high_count], nodes], 0), matrix
