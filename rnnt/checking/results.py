"""What a check measures, and how far two measurements may differ. It needs no TensorFlow."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

Arrays = Mapping[str, np.ndarray]

# For numbers, and for transcripts. A wrong kernel or reduction is off by about 1.
_LIMITS = {"float32": (1e-3, 0.0), "mixed_bfloat16": (0.2, 0.1), "mixed_float16": (0.05, 0.1)}
_SMALL = 0.01  # A gradient below this share of the whole is mostly rounding, as that of attention's key bias is.


class Measured(NamedTuple):
    """What one set of devices computed in one precision.

    Attributes:
        loss: Of the first update.
        gradients: Its gradients, by weight.
        changes: What it added to each trained weight, and to each of the moving statistics.
        eval_losses: [clips] The losses of the fitted model.
        transcripts: For each search, the fitted model's transcript of each clip.
        seconds: How long the first update took, a later one, and each search.
    """

    loss: float
    gradients: Arrays
    changes: Arrays
    eval_losses: np.ndarray
    transcripts: Mapping[str, list[str]]
    seconds: Mapping[str, float]


class Reference(NamedTuple):
    """The CPU's results, and the trainer's states that they came from: as initialised, and fitted to the clips."""

    measured: Measured
    initial: Arrays
    fitted: Arrays


class Difference(NamedTuple):
    """How far one quantity is from the CPU's, relative to its size. `detail` says where, or of how many."""

    name: str
    value: float
    limit: float
    detail: str = ""

    @property
    def agrees(self) -> bool:
        return self.value <= self.limit  # NaN does not.


def compare(found: Measured, expected: Measured, precision: str) -> list[Difference]:
    """Returns the difference in each quantity, with the limit of that precision."""
    limit, word_limit = _LIMITS[precision]
    gradients = expected.gradients
    floor = _SMALL * _norm(*gradients.values())
    errors = {name: _norm(found.gradients[name] - own) / max(_norm(own), floor) for name, own in gradients.items()}
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=math.inf))
    # Adam's first step has the same size for every gradient, even one that is only rounding. So weigh it by that.
    steps = [[each.changes[name] * own for name, own in gradients.items()] for each in (found, expected)]
    moving = [name for name in expected.changes if name not in gradients]
    statistics = [[each.changes[name] for name in moving] for each in (found, expected)]
    # A fitted model's losses are near 0, where only an absolute error means anything.
    eval_errors = np.abs(found.eval_losses - expected.eval_losses) / np.maximum(expected.eval_losses, 1)
    return [
        Difference("loss", abs(found.loss / expected.loss - 1), limit / 10),
        Difference("gradients", errors[worst], limit, f"most in {worst}"),
        Difference("update", _relative(*steps), limit),
        *([Difference("moving statistics", _relative(*statistics), limit)] if moving else []),
        Difference("evaluation loss", float(eval_errors.max()), limit),
        *(_words(name, found.transcripts[name], texts, word_limit) for name, texts in expected.transcripts.items()),
    ]


def _words(name: str, found: list[str], expected: list[str], limit: float) -> Difference:
    """If the CPU's transcripts are empty nothing has been compared, which does not pass."""
    errors = sum(Levenshtein.distance(ours.split(), its.split()) for ours, its in zip(found, expected, strict=True))
    words = sum(len(text.split()) for text in expected)
    return Difference(name, errors / words if words else math.nan, limit, f"{errors} of {words} words")


def _relative(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    size = _norm(*expected)
    error = _norm(*(ours - its for ours, its in zip(found, expected, strict=True)))
    return error / size if size else error


def _norm(*arrays: np.ndarray) -> float:
    return math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))
