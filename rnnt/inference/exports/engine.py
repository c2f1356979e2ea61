"""An export as an engine, run by its format's own runtime."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from rnnt.data.text import TextNormalizer
from rnnt.decoding import BeamSearch, GreedySearch, SearchOptions
from rnnt.decoding.call_hotwords import CallHotwords
from rnnt.decoding.decoder import Decoder, Hypothesis, search_state_spec, unbatch
from rnnt.decoding.fusion.hotwords import HotwordTables
from rnnt.errors import UserError
from rnnt.inference.engine import Chunker, ChunkLabels
from rnnt.inference.exports.backends import backend
from rnnt.inference.exports.folder import ExportFolder
from rnnt.inference.exports.model import ExportedModel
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
        if options.chunk_ms not in (None, self._settings.chunk_ms):
            raise UserError(
                f"{self._path} is an export, with its chunk built in, so it cannot take --chunk_ms={options.chunk_ms}. "
                "Export the run with it, or leave it out."
            )
        self.tokenizer = folder.load_tokenizer(self._settings.tokenizer)
        self.sample_rate, self.frame_seconds = self._settings.sample_rate, self._settings.frame_seconds
        self._built_in = GreedySearch(self._settings.max_symbols)
        normalizer = TextNormalizer(case="keep", punctuation="keep")  # Hotwords match whatever those are.
        search = options.build(self._built_in, self.tokenizer, normalizer, cast(Joiner, None))
        self.nbest = search.nbest if isinstance(search, BeamSearch) else None
        self.hotwords = CallHotwords(search, options, self.tokenizer, normalizer)
        streams = None not in (self._settings.chunk_ms, self._settings.stream)
        self.decodes_as_stream = streams and isinstance(search, GreedySearch)
        self._function = functools.cache(backend(self._settings.format).load(folder.path))
        self._function("transcribe" if self._is_built_in(self.hotwords.default) else "encoder")

    def segment_seconds(self) -> float:
        return self._settings.segment_seconds

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        if self._is_built_in(hotwords := hotwords or self.hotwords.default):
            return [[hypothesis_of(self._function("transcribe")(audio=clip))] for clip in clips]
        encoded = (self._function("encoder")(audio=clip)["encoded"] for clip in clips)
        return [
            unbatch(self._search_whole(Padded(x[None], np.array([len(x)], np.int32)), hotwords))[0] for x in encoded
        ]

    def chunker(self, hotwords: HotwordTables | None = None) -> Chunker:
        if (sizes := self._settings.stream) is None:
            raise UserError(f"{self._path} cannot stream. Export a streaming model's run with --stream.")
        stream, is_built_in = self._function("stream"), self._is_built_in(hotwords := hotwords or self.hotwords.default)
        if not is_built_in and "chunk" not in sizes:
            raise UserError(
                f"{self._path} is from an earlier release, and streams only with plain greedy search. "
                "Export the run again, or leave out --beam, --nbest, --lm and --hotwords."
            )

        def step(samples: np.ndarray, length: int, state: State) -> tuple[ChunkLabels, State]:
            outputs = stream(audio=samples, length=np.array([length], np.int32), state=state[0])
            if is_built_in:
                return ChunkLabels(hypothesis_of(outputs)), (outputs["new_state"], ())
            encoded = Padded(outputs["encoded"][None], outputs["valid_frames"])
            results, search_state = self._search_chunk(encoded, state[1], hotwords)
            return ChunkLabels.of(results), (outputs["new_state"], search_state)

        initial = np.zeros([1, sizes["state_size"]], np.float32), () if is_built_in else self._initial_search_state
        return Chunker(sizes["window"], sizes["advance"], initial, step, sizes.get("delay", 0))

    def _is_built_in(self, hotwords: HotwordTables) -> bool:
        return self.hotwords.search == self._built_in and not len(hotwords.advance)

    @functools.cached_property
    def _model(self) -> ExportedModel:
        return ExportedModel(self._function, self._settings, self.tokenizer.size)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(cast(Transducer, self._model), self.hotwords.search, nbest=bool(self.nbest))

    @functools.cached_property
    def _initial_search_state(self) -> State:
        return compile_step(lambda: self._decoder.initial_search_state(self.hotwords.default))()

    @functools.cached_property
    def _search_whole(self) -> Callable:
        return self._compile(self._decoder.search_whole)

    @functools.cached_property
    def _search_chunk(self) -> Callable:
        return self._compile(self._decoder.search_chunk, search_state_spec(self._initial_search_state))

    def _compile(self, method: Callable, *state: Any) -> Callable:
        encoded = Padded(tf.TensorSpec([1, None, self._model.width]), tf.TensorSpec([1], tf.int32))
        return compile_step(method, encoded, *state, HotwordTables.spec(self.tokenizer.size))


def hypothesis_of(outputs: Mapping[str, np.ndarray]) -> Hypothesis:
    """Reads the outputs of `transcribe` or `stream`. Without `durations` among them, each token lasts one frame."""
    is_label = outputs["tokens"] != BLANK
    parts = outputs["tokens"], outputs["frames"], outputs["log_probs"], outputs.get("durations", 0 * outputs["frames"])
    return Hypothesis(*(part[is_label].tolist() for part in parts))
