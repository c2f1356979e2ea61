"""Voice activity detection (VAD) by level, in whole recordings and in streams.

A model does best on audio like its training clips. So at a pause it finishes its clip, and starts the next afresh just
before the sound comes back.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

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


# Levels, in decibels.
_FAR_BELOW = 25.0  # So far under the sound just before it, a step is quiet, flat or not.
_RECENT_FALL, _PEAK_FALL = 0.1, 0.002  # By which a loud step's level is forgotten in each step after it.
# Lengths, in steps.
_SHORT_STREAM_PAUSE = 25
_LEAD = 30
_SHARE = 0.25


class Sound(NamedTuple):
    """Samples for the model, from that place in the stream on. After a `Cut` they start a new clip."""

    start: int
    samples: np.ndarray


class Cut(NamedTuple):
    """The model's clip ends here."""


class Pause(NamedTuple):
    """At this place in the stream, a pause has lasted long enough to end an utterance."""

    position: int


Event = Sound | Cut | Pause


class StreamingVad:
    """Turns blocks of audio into events, which do not depend on where the blocks end.

    Args:
        pause_seconds: A pause that lasts so long ends an utterance, and a clip.
        segment_seconds: The longest clip that suits the model. A shorter pause ends one that is well on its way there.
        uncut_seconds: Nothing is cut before the stream has lasted so long, so that it gives what one clip gives.
        skips_dead_start: Whether digital silence at the start is left out all the same.
    """

    def __init__(
        self,
        sample_rate: int,
        pause_seconds: float,
        segment_seconds: float,
        uncut_seconds: float,
        skips_dead_start: bool = False,
    ) -> None:
        self._step = sample_rate // STEPS_A_SECOND
        self._pause, self._grown, self._uncut = (
            round(seconds * sample_rate / self._step, 6)
            for seconds in (pause_seconds, _SHARE * segment_seconds, uncut_seconds)
        )
        self._levels, self._rest = _Levels(), np.zeros(0, np.float32)
        self._held: collections.deque[np.ndarray] = collections.deque()  # The last steps, which may yet be passed on.
        self._count = self._quiet = 0
        self._opened_at: int | None = None if skips_dead_start else 0

    def push(self, samples: np.ndarray) -> Iterator[Event]:
        """Takes the next [S] samples."""
        samples = np.concatenate([self._rest, samples])
        whole = len(samples) // self._step * self._step
        steps, self._rest = samples[:whole].reshape(-1, self._step), samples[whole:].copy()
        passed: list[np.ndarray] = []
        end = 0
        for step, power in zip(steps, steps.var(1).tolist(), strict=True):
            released, events = self._take(step, power)
            if released:
                passed += released
                end = self._count * self._step
            if events:
                yield from _sound(passed, end)
                yield from events
                passed = []
        yield from _sound(passed, end)

    def finish(self) -> Iterator[Event]:
        """Ends the audio."""
        if self._opened_at is not None:
            yield from _sound([] if self._held else [self._rest], self._count * self._step + len(self._rest))
            yield Cut()

    def _take(self, step: np.ndarray, power: float) -> tuple[list[np.ndarray], list[Event]]:
        """Returns the steps that go to the model now, and what happens after them."""
        is_dead, quiet_for = self._levels.add(power)
        self._count += 1
        was_short, self._quiet = self._quiet < self._pause, max(self._quiet + 1, quiet_for) if quiet_for else 0
        events: list[Event] = [Pause(self._count * self._step)] if was_short and self._quiet >= self._pause else []
        self._held.append(step)
        if self._opened_at is None:
            if is_dead:
                self._held.clear()
            elif len(self._held) > _LEAD:
                self._held.popleft()
            if self._quiet:
                return [], events
            self._opened_at = self._count - len(self._held)
        may_cut = self._count > self._uncut
        released = [] if is_dead and may_cut else [self._held.popleft() for _ in range(len(self._held))]
        enough = min(self._pause, _SHORT_STREAM_PAUSE) if self._count - self._opened_at >= self._grown else self._pause
        if may_cut and self._quiet >= enough:
            self._held.clear()
            self._opened_at, events = None, [Cut(), *events]
        return released, events


class _Levels:
    """Tells quiet steps from the rest, by the steps before them alone."""

    def __init__(self) -> None:
        self._powers: collections.deque[float] = collections.deque(maxlen=SMOOTHING)
        self._levels: collections.deque[float] = collections.deque(maxlen=PAUSE)
        self._recent = self._peak = -math.inf

    def add(self, power: float) -> tuple[bool, int]:
        """Returns whether the next step is digital silence, and how many steps up to it are now known to be quiet."""
        self._powers.append(power)
        self._levels.append(level := _scalar_decibels(sum(self._powers) / len(self._powers)))
        self._recent = max(level, self._recent - _RECENT_FALL)
        is_dead, highest = _scalar_decibels(power) < DEAD, max(self._levels)
        is_flat = len(self._levels) == PAUSE and highest - min(self._levels) < FLAT
        if is_flat and highest < self._peak - BELOW_SPEECH:
            return is_dead, PAUSE
        self._peak = max(level, self._peak - _PEAK_FALL)  # A pause of any length leaves it as it is.
        return is_dead, int(is_dead or level < self._recent - _FAR_BELOW)


def _sound(steps: list[np.ndarray], end: int) -> Iterator[Sound]:
    if steps:
        samples = np.concatenate(steps)
        yield Sound(end - len(samples), samples)


def _scalar_decibels(power: float) -> float:
    return 10 * math.log10(power + 1e-10)
