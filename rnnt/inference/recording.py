"""Audio from any source, as clips that a model can take. A long file is read twice, and never held whole."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rnnt.data.audio import vad
from rnnt.data.audio.decoders import NamedFile
from rnnt.data.audio.read import read_blocks, read_utterance
from rnnt.data.audio.samples import convert_samples
from rnnt.data.corpus import Utterance
from rnnt.data.problems import ignore
from rnnt.errors import UserError

Audio = str | os.PathLike[str] | bytes | np.ndarray | Utterance | NamedFile

SHORTEST_SECONDS = 0.1
"""Less audio holds no word, though a model might make one up."""

USUAL_SEGMENT_SECONDS = 20.0
"""For a model that does not say how long its training clips were."""

WHOLE_SECONDS = 60.0
"""Evaluation cuts no shorter utterance. The usual test sets have no longer one, and their scores are of whole ones."""

_STRETCH = 1.25  # Nearly every clip like the training clips is then decoded whole, as in evaluation.
_ARRAY_BLOCK = 1 << 19
_HELD_SECONDS = 120  # A corpus's longer files are read in blocks.


class Clip(NamedTuple):
    start: int
    """The place of its first sample in the recording."""
    samples: np.ndarray


class Recording:
    """Audio that has been read through once, and found to be in order.

    Args:
        its_rate: The sample rate of `audio`, if that is an array.
        sample_rate: The model's.
        pretrained: Whether the model is a pretrained one. It then gets segments of whole phrases, and neither digital
            silence nor clips of steady noise.

    Attributes:
        seconds: Its length.
        is_long: Whether it lasts longer than `segment_seconds`.
        blocks: Each call reads it from the start, at the model's rate.
    """

    def __init__(
        self, audio: Audio, its_rate: int | None, sample_rate: int, segment_seconds: float, pretrained: bool = False
    ) -> None:
        self.blocks = _reader(audio, its_rate, sample_rate)
        self._sample_rate, self._pretrained = sample_rate, pretrained
        blocks, head, count = self.blocks(), [np.zeros(0, np.float32)], 0
        while count <= segment_seconds * sample_rate and (block := next(blocks, None)) is not None:
            head.append(block)
            count += len(block)
        self.is_long = count > segment_seconds * sample_rate
        self._spans = [(0, count)]
        if self.is_long:
            self._spans, count = vad.segments(itertools.chain(head, blocks), sample_rate, segment_seconds, pretrained)
        else:
            self.blocks = functools.partial(iter, head)
        self.seconds = count / sample_rate

    def clips(self) -> Iterator[Clip]:
        """A short recording whole, or a long one's segments; but none that is silent or too short for a word."""
        clips, rate = _cut(self.blocks(), self._spans), self._sample_rate
        if self._pretrained:
            clips = (
                part
                for clip in clips
                for part in _without_dead_air(clip, rate)
                if not vad.is_steady(part.samples, rate)
            )
        return (clip for clip in clips if len(clip.samples) >= SHORTEST_SECONDS * rate and clip.samples.any())


def segment_seconds_for(clip_seconds: float | None) -> float:
    """Returns the longest segment that suits a model, given the length that nearly all its training clips keep to."""
    return max(float(math.ceil(_STRETCH * clip_seconds)), 2.0) if clip_seconds else USUAL_SEGMENT_SECONDS


def check_segment_seconds(seconds: float | None) -> None:
    """Raises a `UserError` unless the value of `--segment_seconds` is None or a length that audio can be cut to."""
    if seconds is not None and not 1 <= seconds < math.inf:
        raise UserError(f"--segment_seconds is {seconds}; it must be a finite number of at least 1.")


def _without_dead_air(clip: Clip, sample_rate: int) -> list[Clip]:
    spans = vad.between_dead_air(clip.samples, sample_rate)
    return [Clip(clip.start + start, clip.samples[start:stop]) for start, stop in spans]


def _reader(audio: Audio, its_rate: int | None, sample_rate: int) -> Callable[[], Iterator[np.ndarray]]:
    if isinstance(audio, Utterance) and audio.duration <= _HELD_SECONDS:
        return _blocks_of(read_utterance(audio, sample_rate))
    if isinstance(audio, str | os.PathLike | bytes | NamedFile | Utterance):
        source = os.fspath(audio) if isinstance(audio, os.PathLike) else audio
        warns = iter([None])  # Only the first pass logs what is wrong.
        return lambda: read_blocks(source, sample_rate, next(warns, ignore))
    if its_rate is None:
        raise UserError("An array of samples does not say how fast it was recorded. Pass sample_rate= with it.")
    return _blocks_of(convert_samples(audio, its_rate, sample_rate))


def _blocks_of(samples: np.ndarray) -> Callable[[], Iterator[np.ndarray]]:
    return lambda: (samples[start : start + _ARRAY_BLOCK] for start in range(0, len(samples), _ARRAY_BLOCK))


def _cut(blocks: Iterator[np.ndarray], spans: Iterable[tuple[int, int]]) -> Iterator[Clip]:
    held, end = np.zeros(0, np.float32), 0
    for start, stop in spans:
        while end < stop:
            if (block := next(blocks, None)) is None:
                raise UserError("An audio file became shorter while it was read. Try again once it is complete.")
            held = np.concatenate([held[max(len(held) - (end - start), 0) :], block])
            end += len(block)
        first = len(held) - (end - start)
        yield Clip(start, held[first : first + stop - start].copy())
