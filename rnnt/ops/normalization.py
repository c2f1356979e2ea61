"""Layer and batch normalisation of [N, D] float32 rows."""

from collections.abc import Callable

import tensorflow as tf

from rnnt.ops import devices
from rnnt.ops.graph import custom_gradient

EPSILON = 1e-5


def layer_norm(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Normalises each of [N, D] rows, then applies the [D] `scale` and `offset`."""
    if devices.has_cudnn():
        return _fused_layer_norm(x, scale, offset)
    return _layer_norm(x, scale, offset)


@custom_gradient
def _layer_norm(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """The gradient by hand makes half the passes over the rows that autodiff does, and keeps one copy."""
    centred = x - tf.reduce_mean(x, 1, keepdims=True)
    inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + EPSILON)
    unit = centred * inverse

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
        along = upstream * unit
        scaled_mean = tf.reshape(scale, [-1, 1]) / scale.shape[0]
        to_x = (upstream * scale - upstream @ scaled_mean - unit * (along @ scaled_mean)) * inverse
        return to_x, tf.reduce_sum(along, 0), tf.reduce_sum(upstream, 0)

    return tf.nn.bias_add(unit * scale, offset), gradient


@custom_gradient
def _fused_layer_norm(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """TensorFlow has no kernel for it, but it is cuDNN's batch norm of one image that has a channel for each row."""
    width = scale.shape[0]
    rows = tf.shape(x)[:1]
    image = tf.reshape(x, [1, -1, width, 1])
    shared = {"x": image, "scale": tf.ones(rows), "epsilon": EPSILON, "data_format": "NCHW", "is_training": True}
    found = tf.raw_ops.FusedBatchNormV3(offset=tf.zeros(rows), mean=[], variance=[], **shared)
    unit = tf.reshape(found.y, [-1, width])

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
        kept = {name: getattr(found, name) for name in ("reserve_space_1", "reserve_space_2", "reserve_space_3")}
        to_unit = tf.reshape(upstream * scale, [1, -1, width, 1])
        to_x = tf.raw_ops.FusedBatchNormGradV3(y_backprop=to_unit, **shared, **kept).x_backprop
        return tf.reshape(to_x, [-1, width]), tf.reduce_sum(upstream * unit, 0), tf.reduce_sum(upstream, 0)

    return tf.nn.bias_add(unit * scale, offset), gradient


def batch_norm(
    x: tf.Tensor, valid: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Normalises each column by its valid rows, on all the replicas that share statistics.

    The gradient is by hand, so that sharing costs one all-reduce in each direction.

    Args:
        x: [N, D] finite values.
        valid: [N] true on the rows that count. A replica may have none.
        scale: [D] multiplies the result.
        offset: [D] is added to it.

    Returns:
        The [N, D] result, and the [D] mean and variance, which are not differentiable.
    """
    is_shared = devices.is_shared()

    @custom_gradient
    def differentiable(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], Callable]:
        counted = tf.cast(valid, tf.float32)[None]
        count = tf.reduce_sum(counted)
        fractions = counted / tf.maximum(count, 1.0)
        mean = fractions @ x
        centred = x - mean
        variance = fractions @ tf.square(centred)
        if is_shared:
            count, mean, variance = _pooled(count, mean, variance)
            fractions = counted / tf.maximum(count, 1.0)
            centred = x - mean
        inverse = tf.math.rsqrt(variance + EPSILON)
        unit = centred * inverse

        def gradient(upstream: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
            to_scale = tf.reduce_sum(upstream * unit, 0)
            to_offset = tf.reduce_sum(upstream, 0)
            sums = [to_scale, to_offset]
            if is_shared:
                sums = tf.unstack(devices.replica_sum(tf.stack(sums)))
            through_statistics = tf.reshape(fractions, [-1, 1]) * (unit * sums[0] + sums[1])
            return (upstream - through_statistics) * (inverse * scale), to_scale, to_offset

        return (unit * scale + offset, tf.reshape(mean, [-1]), tf.reshape(variance, [-1])), gradient

    result, mean, variance = differentiable(x, scale, offset)
    return result, tf.stop_gradient(mean), tf.stop_gradient(variance)


def _pooled(count: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """From each replica's count and [1, D] moments to those of all. Summed squares would lose a small variance."""
    width = mean.shape[1]
    each = devices.replica_rows(tf.concat([tf.reshape(count, [1, 1]), mean, variance], axis=1))
    counts, means, variances = tf.split(each, [1, width, width], axis=1)
    count = tf.reduce_sum(counts)
    fractions = counts / tf.maximum(count, 1.0)
    mean = tf.reduce_sum(fractions * means, 0, keepdims=True)
    variance = tf.reduce_sum(fractions * (variances + tf.square(means - mean)), 0, keepdims=True)
    return count, mean, variance
