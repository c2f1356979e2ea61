"""LoRA (Hu et al. 2021): adding low-rank adapters to a model, and merging them into stored weights."""

import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from rnnt.models.layers import Linear
from rnnt.module import by_part, layers_within, named_weights

SCALE = 2.0
"""An adapted kernel is `kernel + SCALE * down @ up`: the paper's alpha is twice the rank. Stored runs rely on it."""

_FACTORS = (("adapter_down", "adapter_up"), ("lora_kernel_a", "lora_kernel_b"))  # Of `Linear`, and of Keras's `Dense`.


def linear_layers(objective: keras.layers.Layer) -> dict[str, keras.layers.Layer]:
    """Returns each `Linear` and each Keras `Dense` layer, under its submodule's name."""
    names = {id(weight): name for name, weight in by_part(named_weights(objective)).items()}
    layers = {}
    for layer in layers_within(objective):
        if isinstance(layer, Linear | keras.layers.Dense) and layer.weights:
            name, _, _ = names[id(layer.weights[0])].rpartition("/")
            layers[name] = layer
    return {name: layers[name] for name in sorted(layers)}


def add_adapter(layer: keras.layers.Layer, rank: int) -> None:
    """Gives one of `linear_layers` an adapter, which starts by changing nothing."""
    limit = 1 / math.sqrt(layer.kernel.shape[0])
    initializer = keras.initializers.RandomUniform(-limit, limit)
    if isinstance(layer, Linear):
        layer.add_adapter(rank, SCALE, initializer)
    else:
        layer.enable_lora(rank, round(SCALE * rank), initializer)


def is_adapter(name: str) -> bool:
    """Says whether a weight's name is that of an adapter's factor."""
    return any(name.rpartition("/")[2] in pair for pair in _FACTORS)


def merged(name: str, weight: np.ndarray, stored: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns a weight with its adapter added, if `stored` has one for it."""
    layer, _, attribute = name.rpartition("/")
    for down, up in _FACTORS:
        if attribute == "kernel" and f"{layer}/{down}" in stored:
            return weight + (SCALE * stored[f"{layer}/{down}"]) @ stored[f"{layer}/{up}"]
    return weight


def mean_factor(name: str, factors: Sequence[np.ndarray]) -> np.ndarray:
    """Joins one factor of several adapters into that of a wider adapter, whose product is the mean of theirs."""
    is_down = any(name.endswith(down) for down, _ in _FACTORS)
    return np.concatenate(factors, axis=1) if is_down else np.concatenate(factors, axis=0) / len(factors)
