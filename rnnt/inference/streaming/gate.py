"""Finds the pauses in audio while it arrives, by its level, and keeps them from the model.

A model does best on audio like its training clips. So at a pause it finishes its clip, and starts the next afresh just
before the sound comes back.
"""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnnt.decoding import pauses

# Levels, in decibels.
_FAR_BELOW = 25.0  # So far under the sound just before it, a step is quiet, flat or not.
_RECENT_FALL, _PEAK_FALL = 0.1, 0.002  # By which a loud step's level is forgotten in each step after it.
# Lengths, in steps.
_SHORT_PAUSE = 25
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


class Gate:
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
        self._step = sample_rate // pauses.STEPS_A_SECOND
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
        enough = min(self._pause, _SHORT_PAUSE) if self._count - self._opened_at >= self._grown else self._pause
        if may_cut and self._quiet >= enough:
            self._held.clear()
            self._opened_at, events = None, [Cut(), *events]
        return released, events


class _Levels:
    """Tells quiet steps from the rest, by the steps before them alone."""

    def __init__(self) -> None:
        self._powers: collections.deque[float] = collections.deque(maxlen=pauses.SMOOTHING)
        self._levels: collections.deque[float] = collections.deque(maxlen=pauses.PAUSE)
        self._recent = self._peak = -math.inf

    def add(self, power: float) -> tuple[bool, int]:
        """Returns whether the next step is digital silence, and how many steps up to it are now known to be quiet."""
        self._powers.append(power)
        self._levels.append(level := _decibels(sum(self._powers) / len(self._powers)))
        self._recent = max(level, self._recent - _RECENT_FALL)
        is_dead, highest = _decibels(power) < pauses.DEAD, max(self._levels)
        is_flat = len(self._levels) == pauses.PAUSE and highest - min(self._levels) < pauses.FLAT
        if is_flat and highest < self._peak - pauses.BELOW_SPEECH:
            return is_dead, pauses.PAUSE
        self._peak = max(level, self._peak - _PEAK_FALL)  # A pause of any length leaves it as it is.
        return is_dead, int(is_dead or level < self._recent - _FAR_BELOW)


def _sound(steps: list[np.ndarray], end: int) -> Iterator[Sound]:
    if steps:
        samples = np.concatenate(steps)
        yield Sound(end - len(samples), samples)


def _decibels(power: float) -> float:
    return 10 * math.log10(power + 1e-10)
