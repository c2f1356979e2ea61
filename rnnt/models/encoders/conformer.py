"""One block of the Conformer.

A batch is one [B * T, D] matrix here: most layers treat each frame alone, and need no reshaping then.
"""

import dataclasses
import inspect
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import gin
import keras
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Size
from rnnt.config.validation import checked
from rnnt.errors import UserError
from rnnt.models.attention import Memory, SelfAttention, View
from rnnt.models.base import Encoder, StreamingEncoder
from rnnt.models.depthwise import DepthwiseConv, Tiling
from rnnt.models.encoders.subsampling import ConvSubsampling, DepthwiseSubsampling
from rnnt.models.layers import LayerNorm, Linear, MaskedBatchNorm, check_rate, dropout, latest, swish
from rnnt.module import Module, is_frozen, layers_within
from rnnt.ops.devices import device_type, under_xla
from rnnt.ops.graph import differentiable_subroutine, subroutine
from rnnt.ops.random import keyed_uniform
from rnnt.structs import Context, Padded

_NORMS = ("layer", "batch")


class BlockSizes(NamedTuple):
    width: int
    heads: int
    kernel_size: int
    expansion: int
    positions: str
    convolution_norm: str
    dropout: float
    causal: bool
    biases: bool = True
    depthwise_bias: bool = False


class Layout(NamedTuple):
    """What all blocks of one pass share."""

    valid: tf.Tensor
    """[B * T] true on valid frames"""
    attention: View
    convolution: Tiling


class BlockState(NamedTuple):
    attention: Memory
    convolution: tf.Tensor
    """[B, kernel size - 1, D]"""


class ConformerBlock(Module):
    """Its four branches start with outputs of standard deviation `gain`."""

    def __init__(self, name: str, sizes: BlockSizes, gain: float) -> None:
        super().__init__(name)
        self.rate = sizes.dropout
        self.first = _FeedForward("first", sizes, gain)
        # Untrained attention adds the utterance's mean to every frame, which hides the differences that an alignment
        # is learnt from. So it starts small.
        self.attention = SelfAttention("attention", sizes.width, sizes.heads, sizes.positions, 0.1 * gain, sizes.biases)
        self.convolution = _Convolution(sizes, gain)
        self.last = _FeedForward("last", sizes, gain)
        self.attention_norm = LayerNorm("attention_norm", sizes.width)
        self.norm = LayerNorm("norm", sizes.width)

    def call(self, x: tf.Tensor, layout: Layout, context: Context) -> tf.Tensor:
        x = _add(x, dropout(self.first(x, context), self.rate, context, gain=0.5))
        x = _add(x, dropout(self.attention(self.attention_norm(x), layout.attention), self.rate, context))
        x = _add(x, dropout(self.convolution(x, layout, context), self.rate, context))
        x = _add(x, dropout(self.last(x, context), self.rate, context, gain=0.5))
        return self.norm(x)

    def initial_state(self, batch_size: tf.Tensor | int, history: int) -> BlockState:
        width, size = self.convolution.depthwise.kernel.shape
        keys, values, past = (
            tf.zeros([batch_size, n, width], self.compute_dtype) for n in (history, history, size - 1)
        )
        return BlockState(Memory(keys, values), past)

    def step(self, x: tf.Tensor, view: View, state: BlockState) -> tuple[tf.Tensor, BlockState]:
        """A causal block on one chunk, outside training."""
        x += 0.5 * self.first(x, Context())
        attended, memory = self.attention.step(self.attention_norm(x), view, state.attention)
        x += attended
        filtered, past = self.convolution.step(x, state.convolution)
        x += filtered
        return self.norm(x + 0.5 * self.last(x, Context())), BlockState(memory, past)


def _add(x: tf.Tensor, branch: tf.Tensor) -> tf.Tensor:
    return tf.add_n([x, branch])  # Unlike `+` it cannot broadcast, so its gradient adds nothing to the graph.


class _FeedForward(Module):
    def __init__(self, name: str, sizes: BlockSizes, gain: float) -> None:
        super().__init__(name)
        self.rate = sizes.dropout
        self.norm = LayerNorm("norm", sizes.width)
        self.expand = Linear("expand", sizes.width, sizes.expansion * sizes.width, sizes.biases)
        self.contract = Linear("contract", sizes.expansion * sizes.width, sizes.width, sizes.biases, gain)

    def call(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        return self.contract(dropout(swish(self.expand(self.norm(x))), self.rate, context))


class _Convolution(Module):
    def __init__(self, sizes: BlockSizes, gain: float) -> None:
        super().__init__("convolution")
        width, norm = sizes.width, sizes.convolution_norm
        if norm not in _NORMS:
            raise UserError(f"The Conformer's convolution_norm is {norm!r}; choose one of {_NORMS}.")
        self.norm = LayerNorm("norm", width)
        self.signal = Linear("signal", width, width, sizes.biases)
        self.gate = Linear("gate", width, width, sizes.biases)
        before = sizes.kernel_size - 1 if sizes.causal else None
        self.depthwise = DepthwiseConv("depthwise", width, sizes.kernel_size, before)
        self.depthwise_bias = self.parameter("depthwise_bias", [width], "zeros") if sizes.depthwise_bias else None
        self.inner_norm = (LayerNorm if norm == "layer" else MaskedBatchNorm)("inner_norm", width)
        self.mix = Linear("mix", width, width, sizes.biases, gain)

    def call(self, x: tf.Tensor, layout: Layout, context: Context) -> tf.Tensor:
        return self._mixed(self.depthwise(self._gated(x), layout.convolution, context.training), layout.valid, context)

    def step(self, x: tf.Tensor, past: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        filtered, past = self.depthwise.step(self._gated(x), past)
        return self._mixed(filtered, None, Context()), past

    def _gated(self, x: tf.Tensor) -> tf.Tensor:
        x = self.norm(x)
        return self.signal(x) * tf.sigmoid(self.gate(x))

    def _mixed(self, x: tf.Tensor, valid: tf.Tensor | None, context: Context) -> tf.Tensor:
        if self.depthwise_bias is not None:
            x = tf.nn.bias_add(x, self.cast(self.depthwise_bias))
        batch_norm = isinstance(self.inner_norm, MaskedBatchNorm)
        return self.mix(swish(self.inner_norm(x, valid, context) if batch_norm else self.inner_norm(x)))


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
@checked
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
@checked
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


_FEWEST_LAYERS = 3  # Making a function costs about as much as tracing a layer.


def run_stack(layers: Sequence[Module], x: tf.Tensor, shared: Any, context: Context) -> tf.Tensor:
    """Passes `x` through each `layer(x, shared, context)` in turn.

    Args:
        layers: Each keeps the shape and type of `x`.
        x: The first layer's input.
        shared: A nest of tensors that need no gradient.
        context: The caller's. Each layer draws other random keys from it.
    """
    plain = tf.executing_eagerly() or under_xla() or device_type() != "CPU"
    functions: dict[Hashable, Callable] = {}
    step, shard = (tf.cast(each, tf.int32) for each in (context.step, context.shard))
    for layer in layers:
        if plain or len(layers) < _FEWEST_LAYERS or (context.training and _has_moving_statistics(layer)):
            x = layer(x, shared, context)
            continue
        with tf.name_scope(layer.name):
            own_shard = tf.bitwise.bitwise_xor(shard, zlib.crc32(layer.name.encode()) >> 1)
            inputs = [x, *map(tf.convert_to_tensor, layer.variables), step, own_shard, *tf.nest.flatten(shared)]
            if (kind := _kind(layer)) not in functions:
                functions[kind] = _as_subroutine(layer, shared, context, inputs)
            x = functions[kind](*inputs)
    return x


def _as_subroutine(layer: Module, shared: Any, context: Context, examples: Sequence[tf.Tensor]) -> Callable:
    variables = layer.variables

    def call(x: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        step, shard, *leaves = others[len(variables) :]
        own = dataclasses.replace(context, step=step, shard=shard)
        own._scope = dataclasses.replace(context._scope, calls={})
        with keras.StatelessScope(list(zip(variables, others, strict=False)), initialize_variables=False):
            return tf.ensure_shape(layer(x, tf.nest.pack_sequence_as(shared, leaves), own), x.shape)

    if not context.training:
        return subroutine(call)
    return differentiable_subroutine(
        call, examples, [0, *(1 + i for i, each in enumerate(variables) if each.trainable)]
    )


def _has_moving_statistics(layer: Module) -> bool:
    return not all(variable.trainable or is_frozen(variable) for variable in layer.variables)


def _kind(layer: Module) -> Hashable:
    """Equal for layers with the same classes, settings and forms of weights. A function counts as a setting."""
    of_keras = vars(keras.layers.Layer(name="empty")).keys()

    def settings(part: keras.layers.Layer) -> tuple:
        own = ((name, value) for name, value in vars(part).items() if name not in of_keras)
        plain = (item for item in own if isinstance(item[1], int | float | str) or inspect.isroutine(item[1]))
        return type(part), part.compute_dtype, part.trainable, *plain

    forms = ((tuple(each.shape), each.dtype, each.trainable, is_frozen(each)) for each in layer.variables)
    return *map(settings, layers_within(layer)), *forms
