"""One block of the Conformer.

A batch is one [B * T, D] matrix here: most layers treat each frame alone, and need no reshaping then.
"""

from typing import NamedTuple

import tensorflow as tf

from rnnt.errors import UserError
from rnnt.models.layers.attention import Memory, SelfAttention, View
from rnnt.models.layers.basic import LayerNorm, Linear, MaskedBatchNorm, dropout, swish
from rnnt.models.layers.depthwise import DepthwiseConv, Tiling
from rnnt.module import Module
from rnnt.structs import Context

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
