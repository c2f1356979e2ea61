"""Recognition of audio while it arrives."""

import math

import numpy as np
import numpy.typing as npt

from rnnt.data.audio.samples import BlockConverter
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.recording import SHORTEST_SECONDS
from rnnt.decoding.transcript import Transcript, Word
from rnnt.decoding.words import Timeline, assemble_words, word_spans
from rnnt.errors import UserError
from rnnt.inference.engine import Engine

_NOTHING = Transcript("", ())


class Stream:
    """One utterance or endless recording. Make one with `Recognizer.stream`.

    Where the blocks end never changes the result. Apart from the transcript, what a stream keeps does not grow.
    """

    def __init__(self, engine: Engine, sample_rate: int) -> None:
        self._engine, self._chunker = engine, engine.chunker()
        self._converter = BlockConverter(sample_rate, engine.sample_rate)
        self._state = self._chunker.initial_state
        self._waiting = np.zeros(0, np.float32)
        self._position = 0  # Of the first waiting sample.
        self._has_sound = self._finished = False
        self._settled: list[Word] = []
        self._open = Hypothesis([], [], [], [])  # The last word, which the next token may continue.
        self._result = _NOTHING

    def feed(self, samples: npt.ArrayLike | bytes) -> Transcript:
        """Takes the next block, and returns all that has been recognised. Only the last word can still change.

        Args:
            samples: [samples] or [samples, channels] integers or floats, or the bytes of 16-bit mono PCM.

        Raises:
            UserError: If the stream is finished, or `samples` has another shape or type, or holds NaN.
        """
        if self._finished:
            raise UserError("This stream is finished. Start another with recognizer.stream().")
        return self._take(self._converter.convert(samples), at_least=self._chunker.window)

    def finish(self) -> Transcript:
        """Recognises the audio that still waits for its chunk to fill, and returns the whole transcript."""
        if not self._finished:
            self._finished = True
            self._result = self._take(self._converter.flush(), at_least=1)
        return self._result

    def _take(self, samples: np.ndarray, at_least: int) -> Transcript:
        """Adds `samples` to the waiting ones, and works them off while there are `at_least` so many."""
        self._has_sound = self._has_sound or bool(samples.any())
        self._waiting = np.concatenate([self._waiting, samples])
        end = self._position + len(self._waiting)
        seconds, emitted = end / self._engine.sample_rate, False
        while len(self._waiting) >= at_least or (self._finished and self._position < end + self._chunker.delay):
            emitted |= self._step()
        if emitted or self._finished:
            self._update(Timeline(self._engine.frame_seconds, end=seconds if self._finished else math.inf))
        return self._result if self._has_sound and seconds >= SHORTEST_SECONDS else _NOTHING

    def _step(self) -> bool:
        """Runs one window, and says whether it gave a token."""
        window, advance, _, step, _ = self._chunker
        real = self._waiting[:window]
        new, self._state = step(np.pad(real, (0, window - len(real))), len(real), self._state)
        first_frame = round(self._position / self._engine.sample_rate / self._engine.frame_seconds)
        self._open.tokens.extend(new.tokens)
        self._open.frames.extend(first_frame + frame for frame in new.frames)
        self._open.log_probs.extend(new.log_probs)
        self._open.durations.extend(new.durations)
        self._waiting, self._position = self._waiting[advance:], self._position + advance
        return bool(new.tokens)

    def _update(self, timeline: Timeline) -> None:
        tokenizer = self._engine.tokenizer
        last = max((span.labels.start for span in word_spans(tokenizer, self._open.tokens)), default=0)
        self._settled += assemble_words(tokenizer, self._open.part(slice(last)), timeline, bool(self._settled))
        self._open = self._open.part(slice(last, None))
        self._result = Transcript.of(
            self._settled + assemble_words(tokenizer, self._open, timeline, bool(self._settled))
        )
