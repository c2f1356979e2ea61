"""SpecAugment (Park et al. 2019), with time masks that follow the utterance's length."""

import gin
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Fraction, Natural
from rnnt.config.validation import checked
from rnnt.module import Module
from rnnt.ops.random import keyed_uniform
from rnnt.structs import Padded


@gin.register
@checked
class SpecAugment(Module):
    """Sets bands and spans of the features to zero, which is their mean.

    Args:
        frequency_masks: How many bands each utterance loses.
        frequency_width: The widest frequency mask, in bins.
        time_masks: How many spans of frames it loses.
        time_fraction: The longest time mask, as a fraction of the utterance.
        warp: Stretches the frequency axis by a factor within 1 ± warp, like another vocal tract would.
    """

    def __init__(
        self,
        frequency_masks: Natural = 2,
        frequency_width: Natural = 27,
        time_masks: Natural = 10,
        time_fraction: Fraction = 0.05,
        warp: BelowOne = 0.0,
    ) -> None:
        super().__init__("spec_augment")
        self.frequency_masks = frequency_masks
        self.frequency_width = frequency_width
        self.time_masks = time_masks
        self.time_fraction = time_fraction
        self.warp = warp

    def call(self, features: Padded, keys: tf.Tensor) -> Padded:
        """Masks a batch.

        Args:
            features: [B, T, D] normalised features.
            keys: [B] int32 seeds. A row's masks follow from its key and its length alone.

        Returns:
            [B, T, D] features of the same lengths.
        """
        values = self._warped(features.values, keys) if self.warp else features.values
        bins = values.shape[-1]
        frames = tf.cast(features.lengths, tf.float32)[:, None]
        bands = _spans(keys, 1, self.frequency_masks, float(min(self.frequency_width, bins)), float(bins), bins)
        longest = tf.floor(frames * self.time_fraction)
        spans = _spans(keys, 3, self.time_masks, longest, frames, tf.shape(values)[1])
        return Padded(tf.where(bands[:, None, :] | spans[:, :, None], 0.0, values), features.lengths)

    def _warped(self, values: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        bins = tf.range(values.shape[-1], dtype=tf.float32)
        factors = 1 + self.warp * (2 * keyed_uniform(keys, 1) - 1)
        sources = tf.minimum(bins * factors, bins[-1])
        interpolation = tf.nn.relu(1 - tf.abs(bins[:, None] - sources[:, None, :]))
        return values @ interpolation


def _spans(
    keys: tf.Tensor, stream: int, count: int, widest: tf.Tensor | float, extent: tf.Tensor | float, size: tf.Tensor
) -> tf.Tensor:
    """[B, size] true inside any of `count` random spans that lie within `extent`."""
    widths = tf.floor(keyed_uniform(keys, count, stream) * (widest + 1))
    starts = tf.floor(keyed_uniform(keys, count, stream + 1) * (extent - widths + 1))
    offsets = tf.cast(tf.range(size), tf.float32) - starts[..., None]
    return tf.reduce_any((offsets >= 0) & (offsets < widths[..., None]), axis=1)
