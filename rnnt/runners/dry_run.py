"""Tries a config without writing anything, and reports its memory and its speed."""

import logging
import math
import resource
import sys
import time
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from rnnt.data.plan import Draws
from rnnt.fine_tuning.lora import is_adapter
from rnnt.module import is_frozen_parameter, named_weights
from rnnt.runners.build import Parts, count_parameters, describe_parameters
from rnnt.runners.faults import describe_batch
from rnnt.runners.training_data import Stepper

_log = logging.getLogger(__name__)


_TIMED_UPDATES = 3


def dry_run(parts: Parts) -> str:
    """Runs the costliest update of the first epoch, then times a few ordinary ones. Returns a report."""
    model, data, steps = parts.model, parts.stepper.data, parts.recipe.train_steps
    updates = data.epoch(0)
    seconds = [data.loader.seconds(draws) for draws in updates]
    padded = np.array([len(each) * each.max() for each in seconds])
    audio = sum(each.sum() for each in seconds)
    # Attention grows with the longest clip, and the lattice with the longest transcript.
    longest = np.array([each.max() for each in seconds])
    wordiest = np.array([data.corpus.text_lengths[draws.indices].max() for draws in updates])
    costliest = dict.fromkeys(int(np.argmax(cost)) for cost in (padded * longest, padded * wordiest))

    layers = {"encoder": model.encoder, "predictor": model.predictor, "joiner": model.joiner, "model": model}
    counts = {name: describe_parameters(part) for name, part in layers.items()}
    counts["in the losses"] = f"{count_parameters(parts.objective) - count_parameters(model):,}"
    lines = [
        "Parameters: " + ", ".join(f"{name} {count}" for name, count in counts.items()),
        f"Data: {sum(map(len, seconds)):,} utterances, {audio / 3600:.2f} hours and {len(updates):,} updates an epoch, "
        f"{1 - audio / padded.sum():.1%} padding; {steps:,} updates are {steps / len(updates):.1f} epochs",
    ]
    _log.info("Trying the costliest batch, beside %s.", footprint(parts))
    with parts.config.active():
        lines += [f"Costliest batch: {_try(parts.stepper, updates[i])[0]}: it fits" for i in costliest]
        ordinary = updates[:_TIMED_UPDATES]
        if data.loader.shapes:
            for draws in ordinary:
                _try(parts.stepper, draws)  # Compiles its shape.
        shapes, times = zip(*(_try(parts.stepper, draws) for draws in ordinary), strict=True)
    each = float(np.mean(times))
    lines += describe_memory(parts)
    lines.append(f"First batches: {'; '.join(shapes)}")
    lines.append(f"Time: {each:.2f} s an update, about {tqdm.format_interval(each * steps)} without evaluations")
    return "\n".join(lines)


def _try(stepper: Stepper, draws: Draws) -> tuple[str, float]:
    batches, sample_rate = stepper.data.load(draws), stepper.data.loader.sample_rate
    began = time.monotonic()
    stepper.update(batches)
    return describe_batch(batches[0], sample_rate), time.monotonic() - began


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
