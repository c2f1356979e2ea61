"""Weights that training leaves alone."""

from collections.abc import Iterable

import keras

from rnnt.module import freeze_weight, is_frozen, layers_within


def freeze(objective: keras.layers.Layer, weights: Iterable[keras.Variable]) -> None:
    """Freezes some of an objective's weights, and every layer that has no others."""
    for weight in weights:
        freeze_weight(weight)
    for layer in layers_within(objective):
        if layer.weights and all(map(is_frozen, layer.weights)):
            layer.trainable = False  # Which is what Keras's batch normalisation looks at.
