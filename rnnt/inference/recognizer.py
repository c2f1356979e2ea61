"""Transcribes audio with a trained model."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rnnt.data.loader import prefetch
from rnnt.decoding import SearchOptions
from rnnt.errors import UserError
from rnnt.inference import aligning
from rnnt.inference.batching import transcribe_all
from rnnt.inference.engine import Engine
from rnnt.inference.exports.engine import ExportEngine
from rnnt.inference.exports.folder import ExportFolder
from rnnt.inference.recording import Audio, Recording
from rnnt.inference.run_engine import RunEngine
from rnnt.inference.stream import Stream
from rnnt.inference.transcript import Transcript
from rnnt.pretrained.opening import open_model


class Recognizer:
    """A model ready to transcribe. Make one with `load`.

    Audio is a path, the bytes of an audio file, or an array of samples with its `sample_rate`: integers or floats,
    mono or not. It may have any length.

    Attributes:
        sample_rate: The model's. Other audio is resampled to it.
        segment_seconds: A longer recording is cut in its pauses, into segments of at most this length.
    """

    def __init__(self, engine: Engine, segment_seconds: float | None = None) -> None:
        if segment_seconds is not None and not 1 <= segment_seconds < math.inf:
            raise UserError(f"--segment_seconds is {segment_seconds}; it must be a finite number of at least 1.")
        self._engine = engine
        self.sample_rate = engine.sample_rate
        self.segment_seconds = segment_seconds or engine.segment_seconds()

    @classmethod
    def load(
        cls,
        model_dir: str | os.PathLike[str],
        checkpoint: str | int | None = None,
        overrides: Sequence[str] = (),
        *,
        segment_seconds: float | None = None,
        **search: Any,
    ) -> "Recognizer":
        """Loads a run folder or an export.

        Args:
            checkpoint: "best", "last", a step, or "average:N". By default the best if there is one, else the last.
            overrides: Gin bindings, such as "GreedySearch.max_symbols=5".
            segment_seconds: By default a little more than the training clips lasted.
            search: The fields of `SearchOptions`: beam, nbest, lm, lm_weight, hotwords, hotword_weight and chunk_ms.
        """
        options, exported = SearchOptions(**search), ExportFolder(model_dir)
        if not exported.exists():
            return cls(RunEngine(open_model(model_dir), checkpoint, overrides, options), segment_seconds)
        if checkpoint is not None or overrides:
            raise UserError(
                f"{exported.path} is an export, with its checkpoint and config built in. "
                "Pass --checkpoint and gin overrides to `rnnt export` instead."
            )
        return cls(ExportEngine(exported, options), segment_seconds)

    def transcribe(self, audio: Audio, sample_rate: int | None = None) -> Transcript:
        """The transcript of one recording."""
        (result,) = transcribe_all(self._engine, [self._open(audio, sample_rate)])
        if isinstance(result, UserError):
            raise result
        return result

    def transcribe_many(
        self, recordings: Iterable[Audio], sample_rate: int | None = None
    ) -> Iterator[Transcript | UserError]:
        """Transcribes in batches, and yields in the order given. For a bad recording it yields the error."""
        if isinstance(recordings, str | os.PathLike | bytes):
            raise UserError("transcribe_many takes a list of recordings. For one, call transcribe.")

        def attempt(audio: Audio) -> Recording | UserError:
            try:
                return self._open(audio, sample_rate)
            except UserError as error:
                return error

        with prefetch(attempt, recordings) as opened:
            yield from transcribe_all(self._engine, opened)

    def stream(self, sample_rate: int | None = None) -> Stream:
        """Starts a stream of audio at `sample_rate`, by default the model's. Several can be open at once."""
        return Stream(self._engine, self.sample_rate if sample_rate is None else sample_rate)

    def align(self, audio: Audio, text: str, sample_rate: int | None = None) -> Transcript:
        """The words of `text`, normalised as in training, with their times in `audio`."""
        if not isinstance(self._engine, RunEngine):
            raise UserError("An export cannot align. Give the run folder that it was made from.")
        return aligning.align(self._engine, self._open(audio, sample_rate), text)

    def _open(self, audio: Audio, sample_rate: int | None) -> Recording:
        return Recording(audio, sample_rate, self.sample_rate, self.segment_seconds)
