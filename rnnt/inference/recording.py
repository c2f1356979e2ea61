"""Audio from any source, as clips that a model can take. A long file is read twice, and never held whole."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from rnnt.data.audio import vad
from rnnt.data.audio.decoders import NamedFile
from rnnt.data.audio.read import read_blocks, read_utterance
from rnnt.data.audio.samples import convert_samples
from rnnt.data.corpus import Utterance
from rnnt.data.problems import ignore
from rnnt.decoding.backend import Clip
from rnnt.errors import UserError

Audio = str | os.PathLike[str] | bytes | np.ndarray | Utterance | NamedFile

SHORTEST_SECONDS = 0.1
"""Less audio holds no word, though a model might make one up."""


_ARRAY_BLOCK = 1 << 19
_IN_MEMORY_SECONDS = 120  # A corpus's longer files are read in blocks.


class Recording:
    """Audio that has been read through once, and found to be in order.

    Args:
        audio: In any form that `Recognizer` takes.
        its_rate: The sample rate of `audio`, if that is an array.
        sample_rate: The model's.
        segment_seconds: The most that a segment of a long recording lasts.
        pretrained: Whether the model is a pretrained one. It then gets segments of whole phrases, and neither digital
            silence nor clips of steady noise.
        whole_seconds: A recording of up to this length is not cut; by default `segment_seconds`.

    Attributes:
        seconds: Its length.
        is_long: Whether it lasts longer than `whole_seconds`.
        blocks: Each call reads it from the start, at the model's rate.
    """

    def __init__(
        self,
        audio: Audio,
        its_rate: int | None,
        sample_rate: int,
        segment_seconds: float,
        pretrained: bool = False,
        whole_seconds: float | None = None,
    ) -> None:
        self.blocks = _reader(audio, its_rate, sample_rate)
        self._sample_rate = sample_rate
        self._pretrained = pretrained
        self._reference = audio.text if isinstance(audio, Utterance) else None

        longest = (whole_seconds or segment_seconds) * sample_rate
        blocks = self.blocks()
        head = [np.zeros(0, np.float32)]
        count = 0
        for block in blocks:
            head.append(block)
            count += len(block)
            if count > longest:
                break
        self.is_long = count > longest
        if self.is_long:
            self._spans, count = vad.segments(itertools.chain(head, blocks), sample_rate, segment_seconds, pretrained)
        else:
            self._spans = [(0, count)]
            self.blocks = functools.partial(iter, head)
        self.seconds = count / sample_rate

    def clips(self) -> Iterator[Clip]:
        """A short recording whole, or a long one's segments; but none that is silent or too short for a word."""
        if self.is_long:
            return self._speech()
        clips = list(self._speech())
        if len(clips) == 1:
            clips = [clips[0]._replace(reference=self._reference)]
        return iter(clips)

    def _speech(self) -> Iterator[Clip]:
        rate = self._sample_rate
        for segment in _cut(self.blocks(), self._spans):
            parts = _without_dead_air(segment, rate) if self._pretrained else [segment]
            for clip in parts:
                if len(clip.samples) < SHORTEST_SECONDS * rate or not clip.samples.any():
                    continue
                if not (self._pretrained and vad.is_steady(clip.samples, rate)):
                    yield clip


def check_segment_seconds(seconds: float | None) -> None:
    """Raises a `UserError` unless the value of `--segment_seconds` is None or a length that audio can be cut to."""
    if seconds is not None and not 1 <= seconds < math.inf:
        raise UserError(f"--segment_seconds is {seconds}; it must be a finite number of at least 1.")


def _without_dead_air(clip: Clip, sample_rate: int) -> list[Clip]:
    spans = vad.between_dead_air(clip.samples, sample_rate)
    return [Clip(clip.start + start, clip.samples[start:stop]) for start, stop in spans]


def _reader(audio: Audio, its_rate: int | None, sample_rate: int) -> Callable[[], Iterator[np.ndarray]]:
    if isinstance(audio, Utterance) and audio.duration <= _IN_MEMORY_SECONDS:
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
    """Yields the clip of each (start, stop) span, in order, and drops the samples before a span as it reads."""
    buffered = np.zeros(0, np.float32)
    end = 0
    for start, stop in spans:
        while end < stop:
            block = next(blocks, None)
            if block is None:
                raise UserError("An audio file became shorter while it was read. Try again once it is complete.")
            keep_from = max(len(buffered) - (end - start), 0)
            buffered = np.concatenate([buffered[keep_from:], block])
            end += len(block)
        first = len(buffered) - (end - start)
        yield Clip(start, buffered[first : first + stop - start].copy())
