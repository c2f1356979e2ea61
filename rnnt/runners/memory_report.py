"""How much memory a run takes on one device: counted from its weights, and measured."""

import math
import resource
import sys
from typing import NamedTuple

import tensorflow as tf

from rnnt.fine_tuning.adapters import is_adapter
from rnnt.module import is_frozen_parameter, named_weights
from rnnt.runners.assembly import Parts

_GRADIENT_COPIES = 3  # A micro-batch's gradients, the same laid end to end, and their sum over micro-batches.


class Footprint(NamedTuple):
    """The bytes that do not depend on the batch."""

    weights: int
    training: int
    """Of gradients, the optimizer's slots and the moving average"""

    def __str__(self) -> str:
        return f"{_size(self.weights)} of weights and {_size(self.training)} of gradients and optimizer state"


def footprint(parts: Parts, everything: bool = False) -> Footprint:
    """Counts the run's memory, or with `everything` what it would be with no adapters and no frozen parameter."""
    recipe, weights, trained = parts.recipe, 0, 0
    for name, weight in named_weights(parts.objective).items():
        if everything and is_adapter(name):
            continue
        count = math.prod(weight.shape)
        weights += count * (4 if everything else tf.as_dtype(weight.dtype).size)
        trained += count * (weight.trainable or (everything and is_frozen_parameter(weight)))
    slots = getattr(recipe.optimizer, "default", recipe.optimizer).slots
    return Footprint(weights, 4 * trained * (_GRADIENT_COPIES + len(slots) + bool(recipe.average_decay)))


def describe_memory(parts: Parts) -> list[str]:
    """Reports the count beside the peak so far. Call it after the costliest update."""
    own, full = footprint(parts), footprint(parts, everything=True)
    devices = [tf.DeviceSpec.from_string(name) for name in parts.hosts.strategy.extended.worker_devices]
    if devices[0].device_type == "GPU":
        peak, place = tf.config.experimental.get_memory_info(f"GPU:{devices[0].device_index}")["peak"], "on one GPU"
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak, place = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, "of this process"
    lines = [f"Memory: {own} on each replica; the peak {place}, with activations, was {_size(peak)}"]
    if full.training > own.training:
        lines.append(f"Training every weight: {full}, so a peak of about {_size(peak + sum(full) - sum(own))}")
    return lines


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
