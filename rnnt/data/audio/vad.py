"""Voice activity detection (VAD) by signal level: `segments` for a whole recording, `StreamingVad` for a stream.

A model does best on audio like its training clips. So both end a segment at a pause, skip the silence, and start the
next segment just before the speech. They measure the power of 10 ms frames, and share what counts as a pause. The
offline VAD compares it with the whole recording's speech, and the streaming one with the speech so far.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Span = tuple[int, int]
"""A start, and the position after the end."""

_FRAMES_PER_SECOND = 100

# Levels, in decibels.
_DIGITAL_SILENCE_DB = -90.0  # Of full scale, and one step of 16-bit audio: no microphone is this quiet.
_NOISE_RANGE_DB = 6.0  # Background noise stays within this range, and speech does not.
_BELOW_SPEECH_DB = 12.0  # A pause is at least so far below the speech.
_STATIONARY_RANGE_DB = 2.0  # The range of a noise's level, once its spectrum is whitened.
_DROP_DB = 25.0  # In a stream, a frame so far below the recent level is quiet, whatever its range.
_RECENT_DECAY_DB = 0.1  # For each frame of a stream, of the recent level and of the peak level.
_PEAK_DECAY_DB = 0.002

# Lengths, in frames.
_SMOOTHING = 5
_PAUSE = 61  # Half of it stays on either side: words fade in and out, and training clips have such margins.
_MIN_DIGITAL_SILENCE = 20  # Less may be a consonant's closure, in gated or synthetic speech.
_DIGITAL_SILENCE_MARGIN = 5  # More would drag down the mean that some models subtract.
_WORD_GAP = 21
_MAX_JOINED_PAUSE = 100  # Between segments, so without their margins. It may well lie within a sentence.
_STATIONARY_SMOOTHING = 10
_PRE_ROLL = 30  # What a stream's segment includes before its speech.
_SHORT_PAUSE = 25  # Ends a stream's segment that has reached `_LONG_FRACTION` of the longest.

_LONG_FRACTION = 0.25
_SPEECH_BAND_HZ = (150, 4000)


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
        The segments in order, in samples; and the number of the recording's samples.
    """
    hop = sample_rate // _FRAMES_PER_SECOND
    power, count = _frame_powers(blocks, hop)
    longest = int(max_seconds * sample_rate / hop)
    speech = _speech_spans(power)
    if phrases:
        speech = _join(speech, longest // 2)
        longest = max(2 * longest // 3, _FRAMES_PER_SECOND)
    spans: list[Span] = []
    for span in speech:
        spans += _split(span, power, longest)
    return _in_samples(spans, hop, count), count


def between_dead_air(samples: np.ndarray, sample_rate: int) -> list[Span]:
    """The spans of samples that remain without digital silence: 0.2 s of it at either end, or 1 s within.

    Such silence distorts the statistics by which a model normalises an utterance, until it finds no words at all.
    """
    hop = sample_rate // _FRAMES_PER_SECOND
    power, count = _frame_powers([samples], hop)
    spans = _runs(~_digital_silence(power))
    return _in_samples(_join(spans, len(power)), hop, count)


def trim_dead_air(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Returns a clip without the digital silence at its ends, unless that is all there is."""
    spans = between_dead_air(samples, sample_rate)
    return samples[spans[0][0] : spans[-1][1]] if spans else samples


def is_steady(samples: np.ndarray, sample_rate: int) -> bool:
    """Whether a clip is stationary, as hiss, rumble, hum and tones are, and speech is not.

    Each frequency of speech is measured against its own mean, so that words still show under a louder noise.
    """
    hop = sample_rate // _FRAMES_PER_SECOND
    width = 4 * hop
    if len(samples) < width + 2 * _STATIONARY_SMOOTHING * hop:  # Too short to tell.
        return False
    windows = sliding_window_view(samples, width)[::hop] * np.hanning(width)
    power = np.abs(np.fft.rfft(windows)) ** 2
    power += 1e-6 * power.mean(0).max() + 1e-20  # What leaks from a tone into other frequencies is not stationary.
    hertz = np.fft.rfftfreq(width, 1 / sample_rate)
    power = power[:, (hertz >= _SPEECH_BAND_HZ[0]) & (hertz <= _SPEECH_BAND_HZ[1])]
    whitened = (power / power.mean(0)).mean(1)
    smoothed = sliding_window_view(whitened, _STATIONARY_SMOOTHING).mean(1)
    return bool(np.ptp(_decibels(smoothed)) < _STATIONARY_RANGE_DB)


class Sound(NamedTuple):
    """Samples for the model, from position `start` of the stream on. After a `Cut` they start a new segment."""

    start: int
    samples: np.ndarray


class Cut(NamedTuple):
    """The segment ends here, so the encoder and the search are reset."""


class Pause(NamedTuple):
    """An endpoint: at this position of the stream, a pause has lasted long enough to end an utterance."""

    position: int


Event = Sound | Cut | Pause


class StreamingVad:
    """Turns blocks of audio into events, which do not depend on where the blocks end.

    Args:
        pause_seconds: A pause that lasts so long ends an utterance, and a segment.
        segment_seconds: The longest segment that suits the model. Past a quarter of it, a shorter pause ends one.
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
        self._hop = sample_rate // _FRAMES_PER_SECOND
        self._pause_frames = round(pause_seconds * sample_rate / self._hop, 6)
        self._long_frames = round(_LONG_FRACTION * segment_seconds * sample_rate / self._hop, 6)
        self._uncut_frames = round(uncut_seconds * sample_rate / self._hop, 6)
        self._levels = _LevelTracker()
        self._remainder = np.zeros(0, np.float32)
        self._held: collections.deque[np.ndarray] = collections.deque()  # The last frames, which may yet be passed on.
        self._frames = 0
        self._quiet_frames = 0
        self._segment_start: int | None = None if skips_dead_start else 0  # None between segments.

    def push(self, samples: np.ndarray) -> Iterator[Event]:
        """Takes the next [S] samples."""
        frames, powers, self._remainder = _frame(self._remainder, samples, self._hop)
        passed: list[np.ndarray] = []
        end = 0
        for frame, power in zip(frames, powers.tolist(), strict=True):
            released, events = self._step(frame, power)
            if released:
                passed += released
                end = self._frames * self._hop
            if events:
                yield from _sound(passed, end)
                yield from events
                passed = []
        yield from _sound(passed, end)

    def finish(self) -> Iterator[Event]:
        """Ends the audio."""
        if self._segment_start is None:
            return
        if not self._held:
            yield Sound(self._frames * self._hop, self._remainder)
        yield Cut()

    def _step(self, frame: np.ndarray, power: float) -> tuple[list[np.ndarray], list[Event]]:
        """Returns the frames that go to the model now, and what happens after them."""
        is_digital_silence = _decibels(power) < _DIGITAL_SILENCE_DB
        self._frames += 1
        self._held.append(frame)
        events = self._count_quiet(self._levels.add(power, is_digital_silence))
        if self._segment_start is None:
            if is_digital_silence:
                self._held.clear()
            elif len(self._held) > _PRE_ROLL:
                self._held.popleft()
            if self._quiet_frames:
                return [], events
            self._segment_start = self._frames - len(self._held)
        may_cut = self._frames > self._uncut_frames
        released = []
        if not (is_digital_silence and may_cut):
            released = list(self._held)
            self._held.clear()
        is_long = self._frames - self._segment_start >= self._long_frames
        enough = min(self._pause_frames, _SHORT_PAUSE) if is_long else self._pause_frames
        if may_cut and self._quiet_frames >= enough:
            self._held.clear()
            self._segment_start = None
            events.insert(0, Cut())
        return released, events

    def _count_quiet(self, known_quiet: int) -> list[Event]:
        """Lengthens or ends the current pause. Returns the endpoint, if the pause has just become long enough."""
        before = self._quiet_frames
        self._quiet_frames = max(before + 1, known_quiet) if known_quiet else 0
        if before < self._pause_frames <= self._quiet_frames:
            return [Pause(self._frames * self._hop)]
        return []


class _LevelTracker:
    """Tells quiet frames from the rest, by the frames before them alone."""

    def __init__(self) -> None:
        self._powers: collections.deque[float] = collections.deque(maxlen=_SMOOTHING)
        self._levels: collections.deque[float] = collections.deque(maxlen=_PAUSE)
        self._recent = -math.inf
        self._peak = -math.inf

    def add(self, power: float, is_digital_silence: bool) -> int:
        """Takes the next frame, and returns how many frames up to it are now known to be quiet."""
        self._powers.append(power)
        level = float(_decibels(sum(self._powers) / len(self._powers)))
        self._levels.append(level)
        self._recent = max(level, self._recent - _RECENT_DECAY_DB)
        if len(self._levels) == _PAUSE and _is_pause(max(self._levels), min(self._levels), self._peak):
            return _PAUSE
        self._peak = max(level, self._peak - _PEAK_DECAY_DB)  # A pause of any length leaves it as it is.
        return int(is_digital_silence or level < self._recent - _DROP_DB)


def _sound(frames: list[np.ndarray], end: int) -> Iterator[Sound]:
    if frames:
        samples = np.concatenate(frames)
        yield Sound(end - len(samples), samples)


def _frame(remainder: np.ndarray, block: np.ndarray, hop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns [frames, hop] whole frames, their [frames] powers, and the samples that remain for the next call."""
    samples = np.concatenate([remainder, block])
    end = len(samples) // hop * hop
    frames = samples[:end].reshape(-1, hop)
    return frames, frames.var(axis=1), samples[end:].copy()  # The variance, since a DC offset does not raise it.


def _decibels(power: Any) -> Any:
    return 10 * np.log10(power + 1e-10)


def _is_pause(highest: Any, lowest: Any, speech: Any) -> Any:
    """Whether levels between `lowest` and `highest` are background noise: flat, and well below the speech's level."""
    return (highest - lowest < _NOISE_RANGE_DB) & (highest < speech - _BELOW_SPEECH_DB)


def _frame_powers(blocks: Iterable[np.ndarray], hop: int) -> tuple[np.ndarray, int]:
    """The power of each frame of a recording, of which the last may be shorter, and the number of its samples."""
    parts = []
    remainder = np.zeros(0, np.float32)
    count = 0
    for block in blocks:
        _, powers, remainder = _frame(remainder, block, hop)
        parts.append(powers)
        count += len(block)
    last = [remainder.var()] if len(remainder) else []
    return np.concatenate([*parts, last]), count


def _digital_silence(power: np.ndarray) -> np.ndarray:
    """[frames] booleans."""
    silent = np.zeros(len(power), bool)
    for start, stop in _runs(_decibels(power) < _DIGITAL_SILENCE_DB):
        silent[start:stop] = stop - start >= _MIN_DIGITAL_SILENCE
    return silent


def _speech_spans(power: np.ndarray) -> list[Span]:
    """The frames between pauses and digital silence, with their margins."""
    level = _decibels(_moving(np.mean, power, _SMOOTHING))
    highest = _moving(np.max, level, _PAUSE)
    lowest = _moving(np.min, level, _PAUSE)
    paused = _is_pause(highest, lowest, np.percentile(level, 99))
    paused_or_margin = _moving(np.max, paused, _PAUSE + _SMOOTHING + 1)
    silent = _digital_silence(power)
    spans = []
    for start, stop in _runs(~paused & ~silent):
        if paused_or_margin[start:stop].all():  # Where two kinds of pause meet, their margins hold no speech.
            continue
        if start > 0 and silent[start - 1]:
            start -= _DIGITAL_SILENCE_MARGIN
        if stop < len(silent) and silent[stop]:
            stop += _DIGITAL_SILENCE_MARGIN
        spans.append((start, stop))
    return spans


def _join(spans: list[Span], longest: int) -> list[Span]:
    """Joins neighbours across short pauses while the result fits."""
    joined = spans[:1]
    for start, stop in spans[1:]:
        previous_start, previous_stop = joined[-1]
        if stop - previous_start <= longest and start - previous_stop <= _MAX_JOINED_PAUSE:
            joined[-1] = (previous_start, stop)
        else:
            joined.append((start, stop))
    return joined


def _split(span: Span, power: np.ndarray, longest: int) -> Iterator[Span]:
    """Cuts at the quietest frame of the quietest gap that leaves neither side very short, until every part fits."""
    offset, end = span
    level = _decibels(power[offset:end])
    gap_level = _moving(np.mean, level, _WORD_GAP)
    shortest = longest // 5
    pending = [(0, len(level))]
    while pending:
        start, stop = pending.pop()
        if stop - start <= longest:
            yield offset + start, offset + stop
            continue
        middle = start + shortest + int(np.argmin(gap_level[start + shortest : stop - shortest]))
        gap = middle - _WORD_GAP // 2
        cut = gap + int(np.argmin(level[gap : gap + _WORD_GAP]))
        pending += [(cut, stop), (start, cut)]


def _in_samples(spans: list[Span], hop: int, count: int) -> list[Span]:
    return [(start * hop, min(stop * hop, count)) for start, stop in spans]


def _runs(marks: np.ndarray) -> list[Span]:
    """The spans in which `marks` is true."""
    edges = np.flatnonzero(np.diff(marks, prepend=0, append=0)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _moving(reduce: Callable[..., np.ndarray], values: np.ndarray, width: int) -> np.ndarray:
    """Reduces an odd `width` of frames around each."""
    padded = np.pad(values, width // 2, mode="edge")
    return reduce(sliding_window_view(padded, width), axis=1)
