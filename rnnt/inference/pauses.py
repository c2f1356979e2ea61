"""Where to cut a long recording: in its pauses, so that each segment is like a training clip and no word is split."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Span = tuple[int, int]

_STEPS_A_SECOND = 100
# Levels, in decibels of full scale.
_DEAD = -90.0  # One step of 16-bit audio: no microphone is this quiet.
_FLAT = 6.0  # Background noise stays within this range, and speech does not.
_BELOW_SPEECH = 12.0
# Lengths, in steps.
_SMOOTHING = 5
_PAUSE = 61  # Half of it stays on either side: words fade in and out, and training clips have such margins.
_DEAD_PAUSE = 20  # Less may be a consonant's closure, in gated or synthetic speech.
_DEAD_MARGIN = 5  # More would drag down the mean that some models subtract.
_GAP = 21


def segments(blocks: Iterable[np.ndarray], sample_rate: int, max_seconds: float) -> tuple[list[Span], int]:
    """Finds the segments of a recording, none longer than `max_seconds`. Nothing but pauses lies between them.

    Returns:
        The first and past-the-last sample of each segment, in order; and the number of the recording's samples.
    """
    step = sample_rate // _STEPS_A_SECOND
    power, count = _powers(blocks, step)
    longest = int(max_seconds * sample_rate / step)
    spans = (span for stretch in _between_pauses(power) for span in _split(stretch, power, longest))
    return [(start * step, min(stop * step, count)) for start, stop in spans], count


def _powers(blocks: Iterable[np.ndarray], step: int) -> tuple[np.ndarray, int]:
    """The variance of each `step` samples, which an offset does not raise, and the number of all samples."""
    powers, rest, count = [], np.zeros(0, np.float32), 0
    for block in blocks:
        count += len(block)
        samples = np.concatenate([rest, block])
        whole, rest = np.split(samples, [len(samples) // step * step])
        powers.append(whole.reshape(-1, step).var(axis=1))
    return np.concatenate([*powers, [rest.var()] if len(rest) else []]), count


def _between_pauses(power: np.ndarray) -> list[Span]:
    """A pause is dead air, or a stretch that is both flat and well below the recording's speech."""
    level = _decibels(_moving(np.mean, power, _SMOOTHING))
    highest, lowest = _moving(np.max, level, _PAUSE), _moving(np.min, level, _PAUSE)
    paused = (highest - lowest < _FLAT) & (highest < np.percentile(level, 99) - _BELOW_SPEECH)
    with_margins = _moving(np.max, paused, _PAUSE + _SMOOTHING + 1)
    dead = np.zeros(len(power) + 1, bool)  # The extra step serves both ends.
    for start, stop in _runs(_decibels(power) < _DEAD):
        dead[start:stop] = stop - start >= _DEAD_PAUSE
    # Where two kinds of pause meet, their margins are left with no speech between them.
    spans = [(start, stop) for start, stop in _runs(~paused & ~dead[:-1]) if not with_margins[start:stop].all()]
    return [
        (start - _DEAD_MARGIN * int(dead[start - 1]), stop + _DEAD_MARGIN * int(dead[stop])) for start, stop in spans
    ]


def _split(span: Span, power: np.ndarray, longest: int) -> Iterator[Span]:
    """Cuts at the quietest step of the quietest gap that leaves neither side very short, until every part fits."""
    first, level = span[0], _decibels(power[slice(*span)])
    gaps, edge, pending = _moving(np.mean, level, _GAP), longest // 5, [(0, len(level))]
    while pending:
        start, stop = pending.pop()
        if stop - start <= longest:
            yield first + start, first + stop
        else:
            gap = start + edge + int(np.argmin(gaps[start + edge : stop - edge])) - _GAP // 2
            cut = gap + int(np.argmin(level[gap : gap + _GAP]))
            pending += [(cut, stop), (start, cut)]


def _runs(marks: np.ndarray) -> list[Span]:
    return [
        (start, stop) for start, stop in np.flatnonzero(np.diff(marks, prepend=0, append=0)).reshape(-1, 2).tolist()
    ]


def _moving(reduce: Callable[..., np.ndarray], values: np.ndarray, width: int) -> np.ndarray:
    """Over an odd `width` of steps around each."""
    return reduce(sliding_window_view(np.pad(values, width // 2, mode="edge"), width), axis=1)


def _decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(power + 1e-10)
