"""Finds what is not speech, by its level: where to cut a long recording, and what to keep from a model."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Span = tuple[int, int]

STEPS_A_SECOND = 100
# Levels, in decibels of full scale.
DEAD = -90.0  # One step of 16-bit audio: no microphone is this quiet.
FLAT = 6.0  # Background noise stays within this range, and speech does not.
BELOW_SPEECH = 12.0
_STEADY = 2.0  # The range of a noise's level, once its spectrum is made flat.
# Lengths, in steps.
SMOOTHING = 5
PAUSE = 61  # Half of it stays on either side: words fade in and out, and training clips have such margins.
_DEAD_PAUSE = 20  # Less may be a consonant's closure, in gated or synthetic speech.
_DEAD_MARGIN = 5  # More would drag down the mean that some models subtract.
_GAP = 21
_SHORT_PAUSE = 100  # Between segments, so without their margins. It may well lie within a sentence.
_STEADY_SMOOTHING = 10

_SPEECH_HERTZ = 150, 4000


def segments(
    blocks: Iterable[np.ndarray], sample_rate: int, max_seconds: float, phrases: bool = False
) -> tuple[list[Span], int]:
    """Finds the segments of a recording. Nothing but pauses lies between them.

    Args:
        blocks: The recording's samples.
        max_seconds: No segment is longer.
        phrases: For a model that needs some context, but loses sentences in too much. A short pause then stays
            within a segment of up to half of `max_seconds`, and no segment lasts more than two thirds of it.

    Returns:
        The first and past-the-last sample of each segment, in order; and the number of the recording's samples.
    """
    step = sample_rate // STEPS_A_SECOND
    power, count = _powers(blocks, step)
    longest = int(max_seconds * sample_rate / step)
    stretches = _between_pauses(power)
    if phrases:
        stretches, longest = _join(stretches, longest // 2), max(2 * longest // 3, STEPS_A_SECOND)
    spans = (span for stretch in stretches for span in _split(stretch, power, longest))
    return [(start * step, min(stop * step, count)) for start, stop in spans], count


def between_dead_air(samples: np.ndarray, sample_rate: int) -> list[Span]:
    """The first and past-the-last samples of what digital silence leaves: 0.2 s of it at either end, or 1 s within.

    Such silence distorts the statistics by which a model normalises an utterance, until it finds no words at all.
    """
    step = sample_rate // STEPS_A_SECOND
    power, count = _powers([samples], step)
    return [(start * step, min(stop * step, count)) for start, stop in _join(_runs(~_dead_air(power)), len(power))]


def trim_dead_air(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Returns a clip without the digital silence at its ends, unless that is all there is."""
    spans = between_dead_air(samples, sample_rate)
    return samples[spans[0][0] : spans[-1][1]] if spans else samples


def is_steady(samples: np.ndarray, sample_rate: int) -> bool:
    """Whether a clip sounds the same throughout, as hiss, rumble, hum and tones do, and speech does not.

    Each frequency of speech is measured against its own mean, so that words still show under a louder noise.
    """
    step = sample_rate // STEPS_A_SECOND
    width = 4 * step
    if len(samples) < width + 2 * _STEADY_SMOOTHING * step:  # Too short to tell.
        return False
    power = np.abs(np.fft.rfft(sliding_window_view(samples, width)[::step] * np.hanning(width))) ** 2
    power += 1e-6 * power.mean(0).max() + 1e-20  # What leaks from a tone into other frequencies is not steady.
    hertz = np.fft.rfftfreq(width, 1 / sample_rate)
    power = power[:, (hertz >= _SPEECH_HERTZ[0]) & (hertz <= _SPEECH_HERTZ[1])]
    level = sliding_window_view((power / power.mean(0)).mean(1), _STEADY_SMOOTHING).mean(1)
    return bool(np.ptp(_decibels(level)) < _STEADY)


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
    level = _decibels(_moving(np.mean, power, SMOOTHING))
    highest, lowest = _moving(np.max, level, PAUSE), _moving(np.min, level, PAUSE)
    paused = (highest - lowest < FLAT) & (highest < np.percentile(level, 99) - BELOW_SPEECH)
    with_margins = _moving(np.max, paused, PAUSE + SMOOTHING + 1)
    dead = np.append(_dead_air(power), False)  # The extra step serves both ends.
    # Where two kinds of pause meet, their margins are left with no speech between them.
    spans = [(start, stop) for start, stop in _runs(~paused & ~dead[:-1]) if not with_margins[start:stop].all()]
    return [
        (start - _DEAD_MARGIN * int(dead[start - 1]), stop + _DEAD_MARGIN * int(dead[stop])) for start, stop in spans
    ]


def _dead_air(power: np.ndarray) -> np.ndarray:
    dead = np.zeros(len(power), bool)
    for start, stop in _runs(_decibels(power) < DEAD):
        dead[start:stop] = stop - start >= _DEAD_PAUSE
    return dead


def _join(spans: list[Span], longest: int) -> list[Span]:
    """Joins neighbours across short pauses while the result fits."""
    joined = spans[:1]
    for start, stop in spans[1:]:
        first, last = joined[-1]
        if stop - first <= longest and start - last <= _SHORT_PAUSE:
            joined[-1] = first, stop
        else:
            joined.append((start, stop))
    return joined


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
