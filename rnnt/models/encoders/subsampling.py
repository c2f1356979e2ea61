"""The first stage of an encoder, which lowers the frame rate."""

from collections.abc import Callable

import gin
import tensorflow as tf

from rnnt.config.ranges import Natural, Size
from rnnt.errors import UserError
from rnnt.models.layers.basic import Linear, scaled_uniform
from rnnt.module import Module
from rnnt.structs import Padded

_PIECE_FRAMES = 16


def stack_frames(x: Padded, factor: int) -> Padded:
    """Lowers the frame rate by putting neighbouring frames side by side.

    Args:
        x: [B, T, D] frames.
        factor: How many become one.

    Returns:
        [B, ceil(T / factor), factor * D] frames, of which each utterance's last is filled up with zeros.
    """
    missing = factor - 1 - (tf.shape(x.values)[1] + factor - 1) % factor  # tf2onnx gets `-T % factor` wrong.
    values = tf.pad(x.zeroed(), [[0, 0], [0, missing], [0, 0]])
    stacked = tf.reshape(values, [tf.shape(values)[0], -1, factor * values.shape[-1]])
    return Padded(stacked, (x.lengths + factor - 1) // factor)


class _Subsampling(Module):
    """Stages with stride 2 over time and frequency, then a projection.

    An output frame sees its own `stride` input frames and fewer than `stride` before them. So padding cannot reach
    it once zeroed, and a stream need only keep `stride` frames.

    Attributes:
        delay: The frames at the start of the features that count as padding.
    """

    def __init__(
        self,
        input_width: int,
        width: int,
        stride: int,
        channels: int,
        later: Callable[..., Module],
        masked: bool = False,
        causal: bool = False,
    ) -> None:
        super().__init__("subsampling")
        if stride < 2 or stride & (stride - 1):
            raise UserError(f"{type(self).__name__}.stride is {stride}; choose 2, 4, 8 or a higher power of two.")
        self.stride, self.masked, self.delay = stride, masked or causal, stride - 1 if causal else 0
        self._loops = self.masked
        padding = ((0, 0), (1, 0), (2 if causal else 1, 1), (0, 0))
        self.convolutions = [_StridedConv("convolution_0", channels, padding, inputs=1)] + [
            later(f"convolution_{i}", channels, padding) for i in range(1, stride.bit_length() - 1)
        ]
        self.projection = Linear("projection", -(-(input_width + self.delay) // stride) * channels, width)

    def call(self, features: Padded, starts: tf.Tensor | None = None, in_pieces: bool = False) -> Padded:
        """Turns [B, T, input_width] features into [B, ceil(T / stride), width] frames.

        Args:
            features: The padding may hold anything.
            starts: [B] the first frame of each row that is no padding, if there is a `delay`. By default that delay.
            in_pieces: If it is `masked`, works through about a second at a time. The first stage's output is the
                largest tensor of a whole pass, and then never exists at once. It suits inference, not gradients.
        """
        stacked = stack_frames(Padded(self.cast(features.values), features.lengths), self.stride)
        x = tf.reshape(stacked.values, [tf.shape(stacked.values)[0], -1, features.values.shape[-1], 1])
        starts = tf.zeros_like(features.lengths) + self.delay if starts is None else starts
        x = (self._convolved_in_pieces if in_pieces and self._loops else self._convolved)(x, starts, features.lengths)
        return Padded(self.projection(x), stacked.lengths)

    def prepare_for_export(self) -> None:
        """Gives up working in pieces, since the converters do not take that loop."""
        self._loops = False

    def _convolved(self, x: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor, is_piece: bool = False) -> tf.Tensor:
        """[B, T * stride, input_width, 1] to [B, T, bands * channels]."""
        first, *later = self.convolutions
        stages: list[Callable[[tf.Tensor], tf.Tensor]] = [first.as_product if is_piece else first, *later]
        for convolution in stages:
            x = convolution(_zeroed_outside(x, starts, ends) if self.masked else x)
            starts, ends = starts // 2, (ends + 1) // 2
        return tf.reshape(x, [tf.shape(x)[0], -1, x.shape[2] * x.shape[3]])

    def _convolved_in_pieces(self, x: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        """What `_convolved` gives. Each piece starts one output frame early, for its context."""
        batch, length, size = tf.shape(x)[0], tf.shape(x)[1], _PIECE_FRAMES * self.stride
        count = (length + size - 1) // size
        x = tf.pad(x, [[0, 0], [self.stride, count * size - length], [0, 0], [0, 0]])

        def convolve(index: tf.Tensor) -> tf.Tensor:
            row, first = index // count, index % count * size
            piece = tf.slice(x, [row, first, 0, 0], [1, size + self.stride, x.shape[2], 1])
            start, end = (edge[row, None] + self.stride - first for edge in (starts, ends))
            return self._convolved(piece, start, end, is_piece=True)[0, 1:]

        at_once = 1 if tf.executing_eagerly() else 2
        pieces = tf.map_fn(convolve, tf.range(batch * count), parallel_iterations=at_once, fn_output_signature=x.dtype)
        return tf.reshape(pieces, [batch, -1, self.projection.kernel.shape[0]])[:, : length // self.stride]


def _zeroed_outside(x: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """Finite [B, T, bands, channels] `x`, with zeros before the [B] frames `starts` and from `ends` on."""
    frames = tf.range(tf.shape(x)[1])
    return x * tf.cast((frames >= starts[:, None]) & (frames < ends[:, None]), x.dtype)[:, :, None, None]


@gin.register
class ConvSubsampling(_Subsampling):
    """Full 3x3 convolutions, as in the Conformer: [B, T, input_width] to [B, ceil(T / stride), width].

    Args:
        input_width: Of a frame of features. The encoder supplies it.
        width: Of an output frame. The encoder supplies it.
        stride: Input frames for each output frame.
        channels: Of each convolution; by default the encoder's width.

    Raises:
        UserError: If `stride` is no power of two.
    """

    def __init__(self, input_width: int, width: int, stride: int = 4, channels: Natural | None = None) -> None:
        super().__init__(input_width, width, stride, channels or width, _StridedConv)


@gin.register
class DepthwiseSubsampling(_Subsampling):
    """FastConformer's (Rekesh et al. 2023): each convolution after the first is depthwise, then pointwise.

    Args:
        input_width: Of a frame of features. The encoder supplies it.
        width: Of an output frame. The encoder supplies it.
        stride: Input frames for each output frame.
        channels: Of each convolution.
        masked: Zeroes what lies past an utterance's end before every stage, as NeMo does, not only before the first.
        causal: NeMo's causal padding, which is masked too. It takes the first `stride` - 1 frames for padding, so
            set `LogMel.delay_frames` to that number.

    Raises:
        UserError: If `stride` is no power of two.
    """

    def __init__(
        self,
        input_width: int,
        width: int,
        stride: int = 8,
        channels: Size = 256,
        masked: bool = False,
        causal: bool = False,
    ) -> None:
        super().__init__(input_width, width, stride, channels, _SeparableConv, masked, causal)


_Padding = tuple[tuple[int, int], ...]


class _StridedConv(Module):
    def __init__(self, name: str, channels: int, padding: _Padding, inputs: int | None = None) -> None:
        super().__init__(name)
        inputs = inputs or channels
        self.kernel = self.parameter("kernel", [3, 3, inputs, channels], scaled_uniform(9 * inputs, gain=2**0.5))
        self.bias = self.parameter("bias", [channels], "zeros")
        self._padding = padding

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = tf.nn.conv2d(x, self.cast(self.kernel), strides=2, padding=list(map(list, self._padding)))
        return tf.nn.relu(tf.nn.bias_add(y, self.cast(self.bias)))

    def as_product(self, x: tf.Tensor) -> tf.Tensor:
        """What `call` gives. For one channel of a known shape, oneDNN would pick a kernel 100 times slower."""
        patches = tf.image.extract_patches(tf.pad(x, self._padding), [1, 3, 3, 1], [1, 2, 2, 1], [1] * 4, "VALID")
        kernel = tf.reshape(self.cast(self.kernel), [patches.shape[3], -1])
        y = tf.nn.relu(tf.nn.bias_add(tf.reshape(patches, [-1, patches.shape[3]]) @ kernel, self.cast(self.bias)))
        return tf.reshape(y, [*patches.shape[:3], self.bias.shape[0]])


class _SeparableConv(Module):
    def __init__(self, name: str, channels: int, padding: _Padding) -> None:
        super().__init__(name)
        self.kernel = self.parameter("kernel", [3, 3, channels, 1], scaled_uniform(9))
        self.mix = Linear("mix", channels, channels, gain=2**0.5)
        self._padding = padding

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = tf.nn.depthwise_conv2d(tf.pad(x, self._padding), self.cast(self.kernel), [1, 2, 2, 1], "VALID")
        return tf.nn.relu(self.mix(y))
