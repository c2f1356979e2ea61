"""The contract of a loss."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.losses.base import Loss, build_loss
from rnnt.models import AdditiveJoiner, Joiner
from rnnt.module import Module
from rnnt.structs import Context, Padded
from rnnt.testing.harness import Harness, checking, noise, require, require_close, with_nan_padding

_LONGEST = 40
_SIZES = {"encoder_width": 6, "predictor_width": 5, "vocabulary": 7}
_SMALL_JOINER = functools.partial(AdditiveJoiner, width=8)


class _Inputs(NamedTuple):
    encoded: Padded
    predicted: tf.Tensor
    labels: Padded


class _Scorer(Module):
    def __init__(self, loss: Callable[..., Loss], joiner: Callable[..., Joiner] | None) -> None:
        super().__init__("scorer")
        self.loss = build_loss(loss, **_SIZES)
        self.joiner = joiner(**_SIZES) if joiner else None

    def call(self, inputs: _Inputs, context: Context) -> tf.Tensor:
        encoded = Padded(self.cast(inputs.encoded.values), inputs.encoded.lengths)
        loss, terms = self.loss(encoded, self.cast(inputs.predicted), inputs.labels, self.joiner, context)
        for name, value in {"the loss": loss, **terms}.items():
            require(value.dtype == tf.float32 and value.shape.rank in (1, None), f"{name} is not [B] float32")
        return loss


def check_loss(make: Callable[..., Loss], joiner: Callable[..., Joiner] | None = _SMALL_JOINER) -> None:
    """Checks that a loss, together with a joiner, keeps the contract of `Loss`.

    The loss must be [B] float32, and finite for every length and for a filler row without frames or labels. Neither
    padding, even NaN, nor other rows of the batch may change it.

    Like every component, it must also trace with unknown shapes, give each trainable weight a gradient, restore from a
    checkpoint, work in mixed precision, and give the same results under XLA.

    Args:
        make: Builds the loss. It is given those of `encoder_width`, `predictor_width` and `vocabulary` that it takes.
        joiner: Builds a small joiner from the same three sizes. None for a loss on the encoder alone, such as CTC.

    Raises:
        AssertionError: With the first property that does not hold.
    """
    example = _inputs([9, 0, 1, 6], [3, 0, 2, 0])
    harness = Harness(lambda: _Scorer(make, joiner), _Scorer.__call__, example)
    counts = [min(frames, frames % 6) + 2 * (frames == 2) for frames in range(_LONGEST + 1)]
    every_length = _inputs(list(range(_LONGEST + 1)), counts)
    with checking("the loss is finite for every length, and for a filler row with no frames and no labels"):
        together = harness.evaluate(_with_garbage_padding(every_length))
        require(np.isfinite(together).all(), f"for 0 to {_LONGEST} frames it is {together}")
    with checking("padding and batch mates change no loss"):
        for row in range(1, _LONGEST + 1):
            encoded, predicted, labels = tf.nest.map_structure(lambda x, row=row: x[row : row + 1], every_length)
            alone = _Inputs(
                encoded._replace(values=encoded.values[:, :row]),
                predicted[:, : counts[row] + 1],
                labels._replace(values=labels.values[:, : counts[row]]),
            )
            require_close(harness.evaluate(alone)[0], together[row])
    harness.check_padding_in_training(_with_garbage_padding(example))
    harness.check_the_rest()


def _inputs(frames: list[int], counts: list[int]) -> _Inputs:
    labels = np.random.default_rng(0).integers(1, _SIZES["vocabulary"], (len(counts), max(counts) + 1), np.int32)
    return _Inputs(
        noise(frames, max(frames) + 1, _SIZES["encoder_width"]),
        noise(counts, max(counts) + 2, _SIZES["predictor_width"], seed=1).values,
        Padded(tf.constant(labels), tf.constant(counts)),
    )


def _with_garbage_padding(inputs: _Inputs) -> _Inputs:
    encoded, predicted, labels = inputs
    return _Inputs(
        with_nan_padding(encoded),
        with_nan_padding(Padded(predicted, labels.lengths + 1)).values,
        Padded(tf.where(labels.mask(), labels.values, 9999), labels.lengths),
    )
