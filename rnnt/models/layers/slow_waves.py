"""Writes sinusoidal codes of distance with fewer waves, to float32's precision.

Most of the waves hardly turn within one utterance. Such a wave is a smooth function of its speed, so it equals a fixed
mixture of the waves at a few Chebyshev points. A 10 s utterance then needs 38 of Conformer-S's 72 waves.
"""

import numpy as np
import tensorflow as tf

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
