"""An export as an engine, run by its format's own runtime."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from rnnt.decoding import SearchOptions
from rnnt.decoding.decoder import Hypothesis
from rnnt.errors import UserError
from rnnt.inference.engine import Chunker
from rnnt.inference.exports.backends import backend
from rnnt.inference.exports.folder import ExportFolder
from rnnt.structs import BLANK


class ExportEngine:
    """An `Engine` that searches greedily, one clip at a time."""

    batch_seconds = 0.0
    nbest: int | None = None

    def __init__(self, folder: ExportFolder, options: SearchOptions) -> None:
        self._path, self._settings = folder.path, folder.settings()
        self._check(options)
        self.tokenizer = folder.load_tokenizer(self._settings.tokenizer)
        self.sample_rate, self.frame_seconds = self._settings.sample_rate, self._settings.frame_seconds
        self.decodes_as_stream = None not in (self._settings.chunk_ms, self._settings.stream)
        self._function = functools.cache(backend(self._settings.format).load(folder.path))
        self._function("transcribe")

    def segment_seconds(self) -> float:
        return self._settings.segment_seconds

    def decode(self, clips: Sequence[np.ndarray]) -> list[list[Hypothesis]]:
        return [[hypothesis_of(self._function("transcribe")(audio=clip))] for clip in clips]

    def chunker(self) -> Chunker:
        if (sizes := self._settings.stream) is None:
            raise UserError(f"{self._path} cannot stream. Export a streaming model's run with --stream.")
        stream = self._function("stream")

        def step(samples: np.ndarray, length: int, state: np.ndarray) -> tuple[Hypothesis, np.ndarray]:
            outputs = stream(audio=samples, length=np.array([length], np.int32), state=state)
            return hypothesis_of(outputs), outputs["new_state"]

        initial = np.zeros([1, sizes["state_size"]], np.float32)
        return Chunker(sizes["window"], sizes["advance"], initial, step, sizes.get("delay", 0))

    def _check(self, options: SearchOptions) -> None:
        built_in = {"beam": 1, "chunk_ms": self._settings.chunk_ms}
        for name, value in dataclasses.asdict(options).items():
            if value not in (None, built_in.get(name)):
                fix = "Export the run with it" if name == "chunk_ms" else "Give the run folder instead"
                raise UserError(
                    f"{self._path} is an export, with greedy search and its chunk built in, so it cannot take "
                    f"--{name}={value}. {fix}, or leave it out."
                )


def hypothesis_of(outputs: Mapping[str, np.ndarray]) -> Hypothesis:
    """Reads the outputs of `transcribe` or `stream`. Without `durations` among them, each token lasts one frame."""
    is_label = outputs["tokens"] != BLANK
    parts = outputs["tokens"], outputs["frames"], outputs["log_probs"], outputs.get("durations", 0 * outputs["frames"])
    return Hypothesis(*(part[is_label].tolist() for part in parts))
