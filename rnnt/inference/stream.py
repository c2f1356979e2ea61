"""Recognition of audio while it arrives."""

import math

import numpy as np
import numpy.typing as npt

from rnnt.data.audio.samples import BlockConverter
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.fusion.hotwords import HotwordTables
from rnnt.decoding.recording import SHORTEST_SECONDS
from rnnt.decoding.transcript import Transcript, Word, best_continuations, join_words
from rnnt.decoding.words import Timeline, assemble_words, word_spans
from rnnt.errors import UserError
from rnnt.inference.engine import Engine
from rnnt.scoring.error_rates import Alternative

_NOTHING = Transcript("", ())


class Stream:
    """One utterance or endless recording. Make one with `Recognizer.stream`.

    Where the blocks end never changes the result. Apart from the transcript, what a stream keeps does not grow.
    """

    def __init__(self, engine: Engine, sample_rate: int, hotwords: HotwordTables | None = None) -> None:
        self._engine, self._chunker = engine, engine.chunker(hotwords)
        self._converter = BlockConverter(sample_rate, engine.sample_rate)
        self._state = self._chunker.initial_state
        self._waiting = np.zeros(0, np.float32)
        self._samples = 0
        self._position = 0  # Of the first waiting sample.
        self._has_sound = self._finished = False
        self._words: list[Word] = []  # Those that are final and complete.
        self._open = Hypothesis([], [], [], [])  # The last final word, which the next token may continue.
        self._tentative: list[Hypothesis] = []  # What may follow it, best first.
        self._result = self._settled = _NOTHING

    @property
    def settled(self) -> Transcript:
        """The start of the transcript that no later audio can take back. With greedy search that is all of it."""
        return self._shown(self._result if self._finished else self._settled)

    def feed(self, samples: npt.ArrayLike | bytes) -> Transcript:
        """Takes the next block, and returns all that has been recognised.

        With greedy search only the last word can still change. A beam search may revise all that is not `settled`.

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
        end = self._samples = self._samples + len(samples)
        seconds, changed = end / self._engine.sample_rate, False
        while len(self._waiting) >= at_least or (self._finished and self._position < end + self._chunker.delay):
            changed |= self._step()
        if changed or self._finished:
            self._update(Timeline(self._engine.frame_seconds, end=seconds if self._finished else math.inf))
        return self._shown(self._result)

    def _shown(self, transcript: Transcript) -> Transcript:
        """Silence and the shortest sounds have no words, as in `Recognizer.transcribe`."""
        is_long_enough = self._samples / self._engine.sample_rate >= SHORTEST_SECONDS
        return transcript if self._has_sound and is_long_enough else _NOTHING

    def _step(self) -> bool:
        """Runs one window, and says whether the transcript may have changed."""
        window, advance, _, step, _ = self._chunker
        real = self._waiting[:window]
        new, self._state = step(np.pad(real, (0, window - len(real))), len(real), self._state)
        first_frame = round(self._position / self._engine.sample_rate / self._engine.frame_seconds)
        final, *self._tentative = (
            each._replace(frames=[first_frame + frame for frame in each.frames]) for each in (new.final, *new.tentative)
        )
        self._open = self._open.then(final)
        self._waiting, self._position = self._waiting[advance:], self._position + advance
        return bool(final.tokens or self._tentative)

    def _update(self, timeline: Timeline) -> None:
        tokenizer = self._engine.tokenizer

        def words_with(labels: Hypothesis) -> list[Word]:
            return self._words + assemble_words(tokenizer, labels, timeline, bool(self._words))

        last = max((span.labels.start for span in word_spans(tokenizer, self._open.tokens)), default=0)
        self._words = words_with(self._open.part(slice(last)))
        self._open = self._open.part(slice(last, None))._replace(score=self._open.score)
        self._result = self._settled = Transcript.of(words_with(self._open))
        if ranked := [self._open.then(each) for each in self._tentative]:
            nbest: list[Alternative] = []
            if self._engine.nbest:
                texts = [Alternative(join_words(words_with(each)), each.score) for each in ranked]
                nbest = best_continuations([Alternative("", 0.0)], texts, self._engine.nbest)
            self._result = Transcript.of(words_with(ranked[0]), nbest)
