"""An export as an engine, run by its format's own runtime."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from rnnt.data.loader import pad
from rnnt.data.text import TextNormalizer
from rnnt.decoding import BeamSearch, GreedySearch, SearchOptions
from rnnt.decoding.call_hotwords import CallHotwords
from rnnt.decoding.decoder import Decoder, Hypothesis, unbatch
from rnnt.decoding.fusion.hotwords import HotwordTables
from rnnt.errors import UserError
from rnnt.inference.exports.backends import backend
from rnnt.inference.exports.folder import ExportFolder
from rnnt.inference.exports.model import ExportedModel
from rnnt.inference.streaming.chunker import Chunker, ChunkLabels, ChunkSearch, Window
from rnnt.inference.streaming.sliding import asks_for_window, sliding_chunker
from rnnt.models import Joiner, Transducer
from rnnt.ops.compiling import compile_step
from rnnt.structs import BLANK, Padded, State


class ExportEngine:
    """An `Engine` that takes one clip at a time.

    Plain greedy search is built into the export. Any other runs here, on the export's encoder, predictor and joiner.
    """

    batch_seconds = 0.0

    def __init__(self, folder: ExportFolder, options: SearchOptions) -> None:
        self._path, self._settings = folder.path, folder.settings()
        is_chunked = self._settings.chunk_ms is not None or self._settings.stream is not None
        self._options, self.slides = options, asks_for_window(options, is_chunked)
        if not self.slides and options.chunk_ms not in (None, self._settings.chunk_ms):
            raise UserError(
                f"{self._path} is an export, with its chunk built in, so it cannot take --chunk_ms={options.chunk_ms}. "
                "Export the run with it, or leave it out."
            )
        self.tokenizer = folder.load_tokenizer(self._settings.tokenizer)
        self.sample_rate, self.frame_seconds = self._settings.sample_rate, self._settings.frame_seconds
        self._built_in = GreedySearch(self._settings.max_symbols)
        normalizer = TextNormalizer(case="keep", punctuation="keep")  # Hotwords match whatever those are.
        search = options.build(self._built_in, self.tokenizer, normalizer, cast(Joiner, self._settings))
        self.nbest = search.nbest if isinstance(search, BeamSearch) else None
        self.hotwords = CallHotwords(search, options, self.tokenizer, normalizer)
        streams = None not in (self._settings.chunk_ms, self._settings.stream)
        self.decodes_as_stream = self.slides or (streams and isinstance(search, GreedySearch))
        self._function = functools.cache(backend(self._settings.format).load(folder.path))
        self._function("transcribe" if self._is_built_in(self.hotwords.default) and not self.slides else "encoder")

    def segment_seconds(self) -> float:
        return self._settings.segment_seconds

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        if self._is_built_in(hotwords := hotwords or self.hotwords.default):
            return [[hypothesis_of(self._function("transcribe")(audio=clip))] for clip in clips]
        encoded = (self._function("encoder")(audio=clip)["encoded"] for clip in clips)
        return [
            unbatch(self._search_whole(Padded(x[None], np.array([len(x)], np.int32)), hotwords))[0] for x in encoded
        ]

    def chunker(self) -> Chunker:
        return self._chunker

    @functools.cached_property
    def _chunker(self) -> Chunker:
        if self.slides or (sizes := self._settings.stream) is None:
            encoder = self._function("encoder")
            return sliding_chunker(
                self, lambda clips: [encoder(audio=clip)["encoded"] for clip in clips], self._search, self._options
            )
        initial = np.zeros([1, sizes["state_size"]], np.float32)
        after, delay = sizes["window"] - sizes["advance"], sizes.get("delay", 0)
        if "chunk" not in sizes:
            return Chunker(sizes["advance"], after, initial, self._step_built_in, delay, None, self._check_built_in)

        def encode(windows: Sequence[Window]) -> list[tuple[np.ndarray, State]]:
            return [(x["encoded"][: x["valid_frames"][0]], x["new_state"]) for x in map(self._stream, windows)]

        return self._search.after(encode, initial, advance=sizes["advance"], after=after, delay=delay)

    def _step_built_in(self, windows: Sequence[Window]) -> list[tuple[ChunkLabels, State]]:
        """For an export whose `stream` does not say which of its frames are real, so that no other search can."""
        return [(ChunkLabels(hypothesis_of(outputs)), outputs["new_state"]) for outputs in map(self._stream, windows)]

    def _check_built_in(self, hotwords: HotwordTables) -> None:
        if not self._is_built_in(hotwords):
            raise UserError(
                f"{self._path} is from an earlier release, and streams only with plain greedy search. "
                "Export the run again, or leave out --beam, --nbest, --lm and --hotwords."
            )

    def _stream(self, window: Window) -> dict[str, np.ndarray]:
        assert self._settings.stream
        audio, length = pad([window.samples], np.float32, self._settings.stream["window"])
        return self._function("stream")(audio=audio[0], length=length, state=window.state)

    def _is_built_in(self, hotwords: HotwordTables) -> bool:
        return self.hotwords.search == self._built_in and not len(hotwords.advance)

    @functools.cached_property
    def _model(self) -> ExportedModel:
        return ExportedModel(self._function, self._settings, self.tokenizer.size)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(cast(Transducer, self._model), self.hotwords.search, nbest=bool(self.nbest))

    @functools.cached_property
    def _search(self) -> ChunkSearch:
        return ChunkSearch(self._decoder, tf.TensorSpec([self._model.width]), self.tokenizer.size, compile_step)

    @functools.cached_property
    def _search_whole(self) -> Callable:
        encoded = Padded(tf.TensorSpec([1, None, self._model.width]), tf.TensorSpec([1], tf.int32))
        return compile_step(self._decoder.search_whole, encoded, HotwordTables.spec(self.tokenizer.size))


def hypothesis_of(outputs: Mapping[str, np.ndarray]) -> Hypothesis:
    """Reads the outputs of `transcribe` or `stream`. Without `durations` among them, each token lasts one frame."""
    is_label = outputs["tokens"] != BLANK
    parts = outputs["tokens"], outputs["frames"], outputs["log_probs"], outputs.get("durations", 0 * outputs["frames"])
    return Hypothesis(*(part[is_label].tolist() for part in parts))
