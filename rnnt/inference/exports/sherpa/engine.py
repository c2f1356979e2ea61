"""An export for sherpa-onnx as an engine, run by that package itself."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from rnnt.data.tokenizers import WORD_START
from rnnt.decoding import GreedySearch, SearchOptions
from rnnt.decoding.call_hotwords import CallHotwords
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.fusion.hotwords import HotwordTables
from rnnt.errors import UserError
from rnnt.inference.exports.backends import import_for, unreadable
from rnnt.inference.exports.folder import ExportFolder, Settings
from rnnt.inference.streaming.chunker import Chunker
from rnnt.system import files
from rnnt.system.cpus import usable_cpus

_MARGIN_SECONDS = 0.05  # Covers the half window that a stream's last frame waits for.


def loading_call(path: str) -> str:
    """Returns the Python expression that loads the export in that folder."""
    folder = ExportFolder(path)
    kind, arguments = _loading(folder.path.rstrip("/"), folder.settings())
    lines = "".join(f"    {name}={value!r},\n" for name, value in arguments.items())
    return f"sherpa_onnx.{kind}.from_transducer(\n{lines})"


def _loading(folder: str, settings: Settings) -> tuple[str, dict[str, Any]]:
    arguments: dict[str, Any] = {name: f"{folder}/{name}.onnx" for name in ("encoder", "decoder", "joiner")}
    arguments |= {"tokens": f"{folder}/tokens.txt", "sample_rate": settings.sample_rate}
    if settings.stream:
        return "OnlineRecognizer", arguments
    return "OfflineRecognizer", arguments | {"model_type": "nemo_transducer"}


class SherpaEngine:
    """An `Engine` with sherpa-onnx's own features and greedy search, so that it gives what a user of those gets."""

    batch_seconds = 0.0
    decodes_as_stream = slides = False
    nbest: int | None = None

    def __init__(self, folder: ExportFolder, options: SearchOptions) -> None:
        self._path, self._settings = folder.path, folder.settings()
        usual = {"beam": 1, "chunk_ms": self._settings.chunk_ms}
        for name, value in dataclasses.asdict(options).items():
            if value not in (None, usual.get(name)):
                raise self._refusal(f"takes no --{name}")
        self.tokenizer = folder.load_tokenizer(self._settings.tokenizer)
        self.sample_rate, self.frame_seconds = self._settings.sample_rate, self._settings.frame_seconds
        self.hotwords = CallHotwords(GreedySearch(), options, self.tokenizer, str)
        self._ids = {piece: token for token, piece in enumerate(self.tokenizer.pieces)}
        library = import_for("sherpa_onnx", "sherpa_onnx")
        with files.local_copy(folder.path) as local:
            kind, arguments = _loading(local, self._settings)
            try:
                self._recognizer = getattr(library, kind).from_transducer(**arguments, num_threads=usable_cpus())
            except (AssertionError, RuntimeError, ValueError) as error:
                raise unreadable(folder.path, error) from error

    def segment_seconds(self) -> float:
        return self._settings.segment_seconds

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        if hotwords is not None and len(hotwords.advance):
            raise self._refusal("takes no hotwords")
        return [[self._streamed(clip) if self._settings.stream else self._whole(clip)] for clip in clips]

    def chunker(self) -> Chunker:
        raise self._refusal("takes only whole recordings")

    def _whole(self, clip: np.ndarray) -> Hypothesis:
        stream = self._recognizer.create_stream()
        stream.accept_waveform(self.sample_rate, clip)
        self._recognizer.decode_stream(stream)
        return self._hypothesis(stream.result, stream.result.ys_log_probs, stream.result.durations)

    def _streamed(self, clip: np.ndarray) -> Hypothesis:
        """It decodes only whole chunks, so silence fills the last one up."""
        sizes, stream = cast(dict, self._settings.stream), self._recognizer.create_stream()
        tail = sizes["advance"] + sizes.get("delay", 0) + round(_MARGIN_SECONDS * self.sample_rate)
        stream.accept_waveform(self.sample_rate, np.pad(clip, (0, tail)))
        stream.input_finished()
        while self._recognizer.is_ready(stream):
            self._recognizer.decode_stream(stream)
        result = self._recognizer.get_result_all(stream)
        return self._hypothesis(result, result.ys_probs, [])

    def _hypothesis(self, result: Any, log_probs: list[float], durations: list[float]) -> Hypothesis:
        """It names tokens by their text, with a space for the start of a word."""
        tokens = [self._ids[text.replace(" ", WORD_START)] for text in result.tokens]
        frames, lengths = ([round(x / self.frame_seconds) for x in each] for each in (result.timestamps, durations))
        return Hypothesis(tokens, frames, log_probs, lengths or [0] * len(tokens))

    def _refusal(self, what: str) -> UserError:
        return UserError(
            f"{self._path} is an export for sherpa-onnx, which here {what}. Use that package's own interface, or the "
            "run, or an export with --format=onnx."
        )
