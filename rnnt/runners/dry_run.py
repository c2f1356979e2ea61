"""Tries a config without writing anything."""

import time

import numpy as np
from tqdm import tqdm

from rnnt.data.plan import Draws
from rnnt.runners.experiment import Experiment, count_parameters
from rnnt.runners.faults.memory import describe_batch, naming_the_batch
from rnnt.runners.runner import LESS_MEMORY

_TIMED_UPDATES = 3


def dry_run(experiment: Experiment) -> str:
    """Runs the costliest update of the first epoch, then times a few ordinary ones. Returns a report."""
    model, data, steps = experiment.model, experiment.data, experiment.recipe.train_steps
    updates = data.epoch(0)
    seconds = [data.loader.seconds(draws) for draws in updates]
    padded = np.array([len(each) * each.max() for each in seconds])
    audio = sum(each.sum() for each in seconds)
    # Attention grows with the longest clip, and the lattice with the longest transcript.
    longest = np.array([each.max() for each in seconds])
    wordiest = np.array([data.corpus.text_lengths[draws.indices].max() for draws in updates])
    costliest = dict.fromkeys(int(np.argmax(cost)) for cost in (padded * longest, padded * wordiest))

    parts = {"encoder": model.encoder, "predictor": model.predictor, "joiner": model.joiner, "model": model}
    counts = {name: count_parameters(part) for name, part in parts.items()}
    counts["in the losses"] = count_parameters(experiment.objective) - counts["model"]
    lines = [
        "Parameters: " + ", ".join(f"{name} {count:,}" for name, count in counts.items()),
        f"Data: {sum(map(len, seconds)):,} utterances, {audio / 3600:.2f} hours and {len(updates):,} updates an epoch, "
        f"{1 - audio / padded.sum():.1%} padding; {steps:,} updates are {steps / len(updates):.1f} epochs",
    ]
    with experiment.config.active():
        lines += [f"Costliest batch: {_try(experiment, updates[i])[0]}: it fits" for i in costliest]
        ordinary = updates[:_TIMED_UPDATES]
        if data.loader.shapes:
            for draws in ordinary:
                _try(experiment, draws)  # Compiles its shape.
        shapes, times = zip(*(_try(experiment, draws) for draws in ordinary), strict=True)
    each = float(np.mean(times))
    lines.append(f"First batches: {'; '.join(shapes)}")
    lines.append(f"Time: {each:.2f} s an update, about {tqdm.format_interval(each * steps)} without evaluations")
    return "\n".join(lines)


def _try(experiment: Experiment, draws: Draws) -> tuple[str, float]:
    batches, sample_rate = experiment.data.load(draws), experiment.data.loader.sample_rate
    began = time.monotonic()
    with naming_the_batch(batches, sample_rate, LESS_MEMORY), experiment.hosts.together(slow=True):
        experiment.trainer.update(batches)
    return describe_batch(batches[0], sample_rate), time.monotonic() - began
