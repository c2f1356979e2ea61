"""Tries a config without writing anything."""

import logging
import time

import numpy as np
from tqdm import tqdm

from rnnt.data.plan import Draws
from rnnt.runners.assembly import Parts, count_parameters, describe_parameters
from rnnt.runners.faults.memory import describe_batch
from rnnt.runners.memory_report import describe_memory, footprint
from rnnt.runners.stepper import Stepper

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
