"""The Conformer encoder (Gulati et al. 2020), offline and streaming."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import gin
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Size
from rnnt.errors import UserError
from rnnt.models.base import Encoder, StreamingEncoder
from rnnt.models.encoders.conformer_block import BlockSizes, BlockState, ConformerBlock, Layout
from rnnt.models.encoders.subsampling import ConvSubsampling, DepthwiseSubsampling
from rnnt.models.layers.basic import check_rate, dropout, latest
from rnnt.models.layers.stacking import run_stack
from rnnt.module import Module
from rnnt.ops.randomness import keyed_uniform
from rnnt.structs import Context, Padded

_OFFLINE = 2**24  # A chunk longer than any utterance.


class _Conformer(Encoder):
    def __init__(self, subsampling: Module, blocks: int, sizes: BlockSizes) -> None:
        super().__init__("conformer", sizes.width, subsampling.stride)
        if blocks < 1:
            raise UserError(f"{type(self).__name__}.blocks is {blocks}; it must be at least 1.")
        self.rate = check_rate(f"{type(self).__name__}.dropout", sizes.dropout)
        self.subsampling = subsampling
        self.blocks = [ConformerBlock(f"block_{i}", sizes, gain=min(1.0, 2 / blocks**0.5)) for i in range(blocks)]
        self._exported = False

    def prepare_for_export(self) -> None:
        """Traces each block by itself, so that a converter sees its weights as constants."""
        self._exported = True

    def _encode(self, frames: Padded, context: Context, visible: tf.Tensor | None = None) -> Padded:
        mask, first = frames.mask(), self.blocks[0]
        view = first.attention.view(mask, visible, training=context.training)
        layout = Layout(tf.reshape(mask, [-1]), view, first.convolution.depthwise.tiling(mask))
        x = dropout(tf.reshape(frames.values, [-1, self.width]), self.rate, context)
        if not self._exported:
            return self._unflatten(run_stack(self.blocks, x, layout, context), frames)
        for block in self.blocks:
            x = block(x, layout, context)
        return self._unflatten(x, frames)

    def _unflatten(self, x: tf.Tensor, like: Padded) -> Padded:
        return Padded(tf.reshape(x, [tf.shape(like.values)[0], -1, self.width]), like.lengths)


@gin.register
class ConformerEncoder(_Conformer):
    """Subsampling, then blocks of feed-forward, attention, convolution and feed-forward modules.

    Args:
        input_width: Of a frame of features. The model supplies it.
        width: Of every block, and of the output.
        blocks: How many there are.
        heads: Of the attention. Each must get an even share of `width`.
        kernel_size: Of the depthwise convolution, in encoder frames.
        expansion: How many times wider a feed-forward module's hidden layer is.
        positions: "relative" or "rotary".
        convolution_norm: "layer", or the paper's "batch", whose statistics depend on ACCUMULATION_STEPS.
        dropout: The rate, on each module's output and within the feed-forward modules.
        subsampling: Builds the first stage from `input_width` and `width`. It sets the encoder's stride.
        biases: Whether the blocks' linear layers have any. The attention's query always has one.
        depthwise_bias: Whether the depthwise convolution has one.

    Raises:
        UserError: If a choice is unknown, or a size or the rate is out of range.
    """

    def __init__(
        self,
        input_width: int,
        width: Size = 144,
        blocks: Size = 16,
        heads: Size = 4,
        kernel_size: Size = 32,
        expansion: Size = 4,
        positions: str = "relative",
        convolution_norm: str = "layer",
        dropout: BelowOne = 0.1,
        subsampling: Callable[..., Module] = ConvSubsampling,
        biases: bool = True,
        depthwise_bias: bool = False,
    ) -> None:
        sizes = BlockSizes(width, heads, kernel_size, expansion, positions, convolution_norm, dropout, causal=False)
        sizes = sizes._replace(biases=biases, depthwise_bias=depthwise_bias)
        super().__init__(subsampling(input_width=input_width, width=width), blocks, sizes)

    def call(self, features: Padded, context: Context) -> Padded:
        if isinstance(self.subsampling, DepthwiseSubsampling) and self.subsampling.masked:
            return self._encode(self.subsampling(features, in_pieces=not context.training), context)
        return self._encode(self.subsampling(features), context)


class _Stream(NamedTuple):
    features: tf.Tensor
    """[B, stride, input_width] the last ones, for the subsampling"""
    elapsed: tf.Tensor
    """[B] int32, the encoder frames so far, counted only as far as anything looks back"""
    blocks: tuple[BlockState, ...]


@gin.register
class StreamingConformerEncoder(_Conformer, StreamingEncoder):
    """A Conformer with causal convolutions, whose frames attend to their own chunk and a bounded history.

    It has `ConformerEncoder`'s settings, and these, all in encoder frames:

    Args:
        history: How far before its chunk a frame can attend, and so the size of a stream's cache.
        training_chunks: Each update draws its chunk from these, so that one model serves them all. None is offline.
        default_chunk: Of a stream for which no latency is named.
        always_chunked: Attends in chunks of `default_chunk` offline too, for a model that was trained on no others.

    Raises:
        UserError: As `ConformerEncoder`, and if `history` or a chunk is below 1.
    """

    def __init__(
        self,
        input_width: int,
        width: Size = 144,
        blocks: Size = 16,
        heads: Size = 4,
        kernel_size: Size = 15,
        expansion: Size = 4,
        positions: str = "relative",
        convolution_norm: str = "layer",
        dropout: BelowOne = 0.1,
        subsampling: Callable[..., Module] = ConvSubsampling,
        history: int = 64,
        training_chunks: Sequence[int | None] = (2, 4, 8, 16, 32, None, None),
        default_chunk: int = 8,
        biases: bool = True,
        depthwise_bias: bool = False,
        always_chunked: bool = False,
    ) -> None:
        sizes = BlockSizes(width, heads, kernel_size, expansion, positions, convolution_norm, dropout, causal=True)
        sizes = sizes._replace(biases=biases, depthwise_bias=depthwise_bias)
        super().__init__(subsampling(input_width=input_width, width=width), blocks, sizes)
        self._chunks = [_OFFLINE if chunk is None else chunk for chunk in training_chunks]
        if min(self._chunks, default=0) < 1 or min(default_chunk, history) < 1:
            raise UserError(
                "StreamingConformerEncoder's history, default_chunk and training_chunks must be at least 1 frame, "
                "and there must be a training chunk."
            )
        self.input_width, self.history, self.default_chunk = input_width, history, default_chunk
        self.always_chunked = always_chunked

    def call(self, features: Padded, context: Context) -> Padded:
        batch_size = tf.shape(features.values)[0]
        frames, _ = self._subsample(features, self._silence(batch_size), tf.zeros([batch_size], tf.int32))
        chunk = self._chunk(context)
        if chunk is None:
            return self._encode(frames, context)
        places = tf.range(tf.shape(frames.values)[1])
        offsets = places - (places // chunk * chunk)[:, None]
        return self._encode(frames, context, visible=(offsets >= -self.history) & (offsets < chunk))

    def initial_state(self, batch_size: tf.Tensor | int) -> _Stream:
        blocks = tuple(block.initial_state(batch_size, self.history) for block in self.blocks)
        return _Stream(self._silence(batch_size), tf.zeros([batch_size], tf.int32), blocks)

    def step(self, features: Padded, state: _Stream) -> tuple[Padded, _Stream]:
        frames, last_features = self._subsample(features, state.features, state.elapsed)
        cached = tf.range(self.history, 0, -1) <= state.elapsed[:, None]
        view = self.blocks[0].attention.view(tf.concat([cached, frames.mask()], axis=1), history=self.history)
        x, blocks = tf.reshape(frames.values, [-1, self.width]), []
        for block, before in zip(self.blocks, state.blocks, strict=True):
            x, after = block.step(x, view, before)
            blocks.append(after)
        elapsed = tf.minimum(state.elapsed + frames.lengths, max(self.history, 2))
        return self._unflatten(x, frames), _Stream(last_features, elapsed, tuple(blocks))

    def _chunk(self, context: Context) -> tf.Tensor | int | None:
        if context.chunk is not None:
            return context.chunk
        if not context.training:
            return self.default_chunk if self.always_chunked else None
        step, stream = tf.unstack(context.update_key("chunk"))
        draw = keyed_uniform(step[None], 1, stream)[0, 0]  # TensorFlow's own integers differ under XLA.
        return tf.gather(self._chunks, tf.cast(draw * len(self._chunks), tf.int32))

    def _silence(self, batch_size: tf.Tensor | int) -> tf.Tensor:
        return tf.zeros([batch_size, self.stride, self.input_width], self.compute_dtype)

    def _subsample(self, features: Padded, before: tf.Tensor, elapsed: tf.Tensor) -> tuple[Padded, tf.Tensor]:
        """Subsamples features that follow those `before` and [B] `elapsed` frames, and returns the last ones too."""
        joined = tf.concat([before, self.cast(features.zeroed())], axis=1)
        extended = Padded(joined, features.lengths + self.stride)
        if delay := getattr(self.subsampling, "delay", 0):
            frames = self.subsampling(extended, tf.maximum(delay + self.stride * (1 - elapsed), 0))
        else:
            frames = self.subsampling(extended)
        return Padded(frames.values[:, 1:], frames.lengths - 1), latest(joined, self.stride)
