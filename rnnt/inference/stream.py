"""Recognition of audio while it arrives."""

import numpy as np
import numpy.typing as npt

from rnnt.data.audio.samples import BlockConverter
from rnnt.errors import UserError
from rnnt.inference.engine import Emissions, Engine
from rnnt.inference.recording import SHORTEST_SECONDS
from rnnt.inference.transcript import Timeline, Transcript, Word, assemble, word_spans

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
        self._open = Emissions([], [], [])  # The last word, which the next token may continue.
        self._result = _NOTHING

    def feed(self, samples: npt.ArrayLike | bytes) -> Transcript:
        """Takes the next block, and returns all that has been recognised. Only the last word can still change.

        Args:
            samples: [samples] or [samples, channels] integers or floats, or the bytes of 16-bit mono PCM.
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
        seconds = (self._position + len(self._waiting)) / self._engine.sample_rate
        emitted = False
        while len(self._waiting) >= at_least:
            emitted |= self._step()
        if emitted:
            self._update(Timeline(self._engine.frame_seconds, end=seconds))
        return self._result if self._has_sound and seconds >= SHORTEST_SECONDS else _NOTHING

    def _step(self) -> bool:
        """Runs one window, and says whether it gave a token."""
        window, advance, _, step = self._chunker
        real = self._waiting[:window]
        found, self._state = step(np.pad(real, (0, window - len(real))), len(real), self._state)
        first_frame = round(self._position / self._engine.sample_rate / self._engine.frame_seconds)
        self._open.tokens.extend(found.tokens)
        self._open.frames.extend(first_frame + frame for frame in found.frames)
        self._open.log_probs.extend(found.log_probs)
        self._waiting, self._position = self._waiting[advance:], self._position + advance
        return bool(found.tokens)

    def _update(self, timeline: Timeline) -> None:
        tokenizer, (tokens, frames, log_probs, _) = self._engine.tokenizer, self._open
        last = word_spans(tokenizer, tokens)[-1].start
        self._settled += assemble(tokenizer, Emissions(tokens[:last], frames[:last], log_probs[:last]), timeline)
        self._open = Emissions(tokens[last:], frames[last:], log_probs[last:])
        self._result = Transcript.of(self._settled + assemble(tokenizer, self._open, timeline))
