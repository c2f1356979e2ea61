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

_GRADIENT_COPIES = 3  # A micro-batch's gradients, their packed copy, and their sum over micro-batches.


class Footprint(NamedTuple):
    """The bytes that do not depend on the batch."""

    weights: int
    training: int
    """Of gradients, the optimizer's slots and the EMA."""

    def __str__(self) -> str:
        return f"{_size(self.weights)} of weights and {_size(self.training)} of gradients and optimizer state"


def dry_run(parts: Parts) -> str:
    """Runs the costliest update of the first epoch, then times a few ordinary ones. Returns a report."""
    model = parts.model
    data = parts.stepper.data
    steps = parts.recipe.train_steps
    updates = data.epoch(0)
    seconds = [data.loader.seconds(draws) for draws in updates]
    padded = np.array([len(each) * each.max() for each in seconds])
    audio = sum(each.sum() for each in seconds)
    # Attention grows with the longest clip, and the lattice with the longest transcript.
    longest = np.array([each.max() for each in seconds])
    most_characters = np.array([data.corpus.text_lengths[draws.indices].max() for draws in updates])
    costliest = dict.fromkeys(int(np.argmax(cost)) for cost in (padded * longest, padded * most_characters))

    layers = {"encoder": model.encoder, "predictor": model.predictor, "joiner": model.joiner, "model": model}
    counts = {name: describe_parameters(layer) for name, layer in layers.items()}
    counts["in the losses"] = f"{count_parameters(parts.objective) - count_parameters(model):,}"
    lines = [
        "Parameters: " + ", ".join(f"{name} {count}" for name, count in counts.items()),
        f"Data: {sum(map(len, seconds)):,} utterances, {audio / 3600:.2f} hours and {len(updates):,} updates an epoch, "
        f"{1 - audio / padded.sum():.1%} padding; {steps:,} updates are {steps / len(updates):.1f} epochs",
    ]
    _log.info("Trying the costliest batch, beside %s.", footprint(parts))
    with parts.config.active():
        for index in costliest:
            shape, _ = _timed_update(parts.stepper, updates[index])
            lines.append(f"Costliest batch: {shape}: it fits")
        ordinary = updates[:_TIMED_UPDATES]
        if data.loader.shapes:
            for draws in ordinary:
                _timed_update(parts.stepper, draws)  # Compiles its shape.
        shapes, times = zip(*(_timed_update(parts.stepper, draws) for draws in ordinary), strict=True)
    mean = float(np.mean(times))
    lines += describe_memory(parts)
    lines.append(f"First batches: {'; '.join(shapes)}")
    lines.append(f"Time: {mean:.2f} s an update, about {tqdm.format_interval(mean * steps)} without evaluations")
    return "\n".join(lines)


def footprint(parts: Parts, everything: bool = False) -> Footprint:
    """Counts the run's memory, or with `everything` what it would be with no LoRA and no frozen parameter."""
    recipe = parts.recipe
    weights = 0
    trained = 0
    for name, weight in named_weights(parts.objective).items():
        if everything and is_adapter(name):
            continue
        count = math.prod(weight.shape)
        weights += count * (4 if everything else tf.as_dtype(weight.dtype).size)
        if weight.trainable or (everything and is_frozen_parameter(weight)):
            trained += count
    slots = getattr(recipe.optimizer, "default", recipe.optimizer).slots
    copies = _GRADIENT_COPIES + len(slots)
    if recipe.average_decay:
        copies += 1
    return Footprint(weights, 4 * trained * copies)


def describe_memory(parts: Parts) -> list[str]:
    """Reports the `footprint` beside the peak memory so far. Call it after the costliest update."""
    own = footprint(parts)
    full = footprint(parts, everything=True)
    devices = [tf.DeviceSpec.from_string(name) for name in parts.hosts.strategy.extended.worker_devices]
    if devices[0].device_type == "GPU":
        peak = tf.config.experimental.get_memory_info(f"GPU:{devices[0].device_index}")["peak"]
        place = "on one GPU"
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        place = "of this process"
    lines = [f"Memory: {own} on each replica; the peak {place}, with activations, was {_size(peak)}"]
    if full.training > own.training:
        lines.append(f"Training every weight: {full}, so a peak of about {_size(peak + sum(full) - sum(own))}")
    return lines


def _timed_update(stepper: Stepper, draws: Draws) -> tuple[str, float]:
    batches = stepper.data.load(draws)
    sample_rate = stepper.data.loader.sample_rate
    began = time.monotonic()
    stepper.update(batches)
    return describe_batch(batches[0], sample_rate), time.monotonic() - began


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
