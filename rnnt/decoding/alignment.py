"""Forced alignment: the best path through a transducer's lattice."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnnt.errors import UserError

Moves = Sequence[tuple[int, int]]


class Path(NamedTuple):
    frames: list[int]
    """The frame on which each label is emitted."""
    log_probs: list[float]
    """Of each label there, whatever its duration."""
    durations: list[int]
    """The frames that each label's arc advances: 0, unless the model is a TDT."""
    score: float
    """The log-probability of the whole path."""


def best_path(arcs: np.ndarray, moves: Moves = ((1, 0), (0, 1))) -> Path:
    """The likeliest of the paths that `lattice_scores` sums over, by Viterbi's algorithm.

    Args:
        arcs: [T, U+1, K] one utterance's log-scores of leaving cell (t, u) by each move, with no padding.
        moves: The (frames, labels) that each kind of arc advances.

    Raises:
        UserError: If no path leads through the lattice.
    """
    score, arrived_by = _sweep(arcs, moves)
    if not np.isfinite(score):
        raise UserError(
            f"No alignment puts {arcs.shape[1] - 1} tokens on {len(arcs)} frames. "
            "Check that the transcript belongs to the audio."
        )
    emitting = [kind for kind, (_, emitted) in enumerate(moves) if emitted]
    t, u, frames, log_probs, durations = len(arcs), arcs.shape[1] - 1, [], [], []
    while u:
        skipped, emitted = moves[arrived_by[t, u]]
        t, u = t - skipped, u - emitted
        if emitted:
            frames.append(t)
            durations.append(skipped)
            log_probs.append(float(np.logaddexp.reduce(arcs[t, u, emitting])))
    return Path(frames[::-1], log_probs[::-1], durations[::-1], score)


def _sweep(arcs: np.ndarray, moves: Moves) -> tuple[float, np.ndarray]:
    """The best path's score, and [T+1, U+1] the kind of the best arc into each cell, one anti-diagonal at a time."""
    length, positions, _ = arcs.shape
    best = np.full((length + 1, positions), -np.inf)
    best[0, 0] = 0.0
    arrived_by = np.zeros(best.shape, np.int16)
    for diagonal in range(length + positions - 1):
        for kind, (skipped, emitted) in enumerate(moves):
            # An arc must stay inside the lattice, and only one that emits nothing may land past the last frame.
            u = np.arange(max(diagonal + skipped + emitted - length, 0), min(diagonal + 1, positions - emitted))
            t = diagonal - u
            scores, target = best[t, u] + arcs[t, u, kind], (t + skipped, u + emitted)
            arrived_by[target] = np.where(scores > best[target], kind, arrived_by[target])
            best[target] = np.maximum(scores, best[target])
    return float(best[-1, -1]), arrived_by
