"""The first stage of an encoder, which lowers the frame rate."""

from collections.abc import Callable

import gin
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.models.layers.basic import Linear, scaled_uniform
from rnnt.module import Module
from rnnt.structs import Padded

_PADDING = [[0, 0], [1, 0], [1, 1], [0, 0]]


def stack_frames(x: Padded, factor: int) -> Padded:
    """[B, T, D] to [B, ceil(T / factor), factor * D], the last frame filled up with zeros."""
    missing = factor - 1 - (tf.shape(x.values)[1] + factor - 1) % factor  # tf2onnx gets `-T % factor` wrong.
    values = tf.pad(x.zeroed(), [[0, 0], [0, missing], [0, 0]])
    stacked = tf.reshape(values, [tf.shape(values)[0], -1, factor * values.shape[-1]])
    return Padded(stacked, (x.lengths + factor - 1) // factor)


class _Subsampling(Module):
    """Stages with stride 2 over time and frequency, then a projection.

    An output frame sees its own `stride` input frames and fewer than `stride` before them. So padding cannot reach
    it once zeroed, and a stream need only keep `stride` frames.
    """

    def __init__(self, input_width: int, width: int, stride: int, channels: int, later: Callable[..., Module]) -> None:
        super().__init__("subsampling")
        if stride < 2 or stride & (stride - 1):
            raise UserError(f"{type(self).__name__}.stride is {stride}; choose 2, 4, 8 or a higher power of two.")
        self.stride = stride
        self.convolutions = [_StridedConv("convolution_0", channels, inputs=1)] + [
            later(f"convolution_{i}", channels) for i in range(1, stride.bit_length() - 1)
        ]
        self.projection = Linear("projection", -(-input_width // stride) * channels, width)

    def call(self, features: Padded) -> Padded:
        stacked = stack_frames(Padded(self.cast(features.values), features.lengths), self.stride)
        batch = tf.shape(stacked.values)[0]
        x = tf.reshape(stacked.values, [batch, -1, features.values.shape[-1], 1])
        for convolution in self.convolutions:
            x = convolution(x)
        return Padded(self.projection(tf.reshape(x, [batch, -1, x.shape[2] * x.shape[3]])), stacked.lengths)


@gin.register
class ConvSubsampling(_Subsampling):
    """Full 3x3 convolutions, as in the Conformer.

    Args:
        channels: Of each convolution; by default the encoder's width.
    """

    def __init__(self, input_width: int, width: int, stride: int = 4, channels: int | None = None) -> None:
        super().__init__(input_width, width, stride, channels or width, _StridedConv)


@gin.register
class DepthwiseSubsampling(_Subsampling):
    """FastConformer's (Rekesh et al. 2023): each convolution after the first is depthwise, then pointwise."""

    def __init__(self, input_width: int, width: int, stride: int = 8, channels: int = 256) -> None:
        super().__init__(input_width, width, stride, channels, _SeparableConv)


class _StridedConv(Module):
    def __init__(self, name: str, channels: int, inputs: int | None = None) -> None:
        super().__init__(name)
        inputs = inputs or channels
        self.kernel = self.parameter("kernel", [3, 3, inputs, channels], scaled_uniform(9 * inputs, gain=2**0.5))
        self.bias = self.parameter("bias", [channels], "zeros")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = tf.nn.conv2d(x, self.cast(self.kernel), strides=2, padding=_PADDING)
        return tf.nn.relu(tf.nn.bias_add(y, self.cast(self.bias)))


class _SeparableConv(Module):
    def __init__(self, name: str, channels: int) -> None:
        super().__init__(name)
        self.kernel = self.parameter("kernel", [3, 3, channels, 1], scaled_uniform(9))
        self.mix = Linear("mix", channels, channels, gain=2**0.5)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = tf.nn.depthwise_conv2d(tf.pad(x, _PADDING), self.cast(self.kernel), [1, 2, 2, 1], "VALID")
        return tf.nn.relu(self.mix(y))
