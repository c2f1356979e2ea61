"""A run's checkpoint, or a pretrained model, as an engine."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rnnt.data.loader import pad
from rnnt.data.shapes import rounded
from rnnt.decoding import BeamSearch, GreedySearch, SearchOptions, SearchResults
from rnnt.decoding.alignment import best_path
from rnnt.decoding.call_hotwords import CallHotwords
from rnnt.decoding.decoder import Decoder, Hypothesis, search_state_spec, unbatch
from rnnt.decoding.fusion.hotwords import HotwordTables
from rnnt.decoding.recording import USUAL_SEGMENT_SECONDS, segment_seconds_for
from rnnt.inference.engine import Chunker, ChunkLabels
from rnnt.losses import joint_scores
from rnnt.ops.compiling import compile_step
from rnnt.pretrained.opening import open_model
from rnnt.structs import Batch, Context, Padded, State

_log = logging.getLogger(__name__)


class RunEngine:
    """An `Engine` that also aligns. Each of its graphs is traced when it is first needed.

    It takes the arguments of `Recognizer.load`.

    Attributes:
        checkpoint: Which weights were loaded, in words.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        checkpoint: str | int | None,
        overrides: Sequence[str],
        options: SearchOptions,
    ) -> None:
        self._folder = open_model(model_dir)
        self.config = self._folder.config(overrides)
        with self.config.active():
            recipe, self.model = self._folder.build_model(for_inference=True)
            self.config.refuse_unused()
        self.tokenizer, self.normalizer = recipe.tokenizer, recipe.normalizer
        search = options.build(recipe.search, recipe.tokenizer, recipe.normalizer, self.model.joiner)
        self.nbest = search.nbest if isinstance(search, BeamSearch) else None
        self.hotwords = CallHotwords(search, options, self.tokenizer, self.normalizer)
        chunk = self.model.chunk_frames(options.chunk_ms)
        self.decoder = Decoder(self.model, self.hotwords.search, chunk, bool(self.nbest))
        self.checkpoint = self._folder.load_weights(self.model, checkpoint)
        self.sample_rate: int = self.model.frontend.sample_rate
        self.frame_seconds: float = self.model.frame_seconds
        self.batch_seconds = recipe.batch_seconds
        self.decodes_as_stream = self.decoder.chunk is not None and isinstance(search, GreedySearch)

    def segment_seconds(self) -> float:
        if not (clip_seconds := self._folder.record().get("clip_seconds")):
            _log.info(
                "%s does not say how long the training clips were, so recordings are cut at %g s. "
                "--segment_seconds changes that.", self._folder.path, USUAL_SEGMENT_SECONDS,
            )  # fmt: skip
        return segment_seconds_for(clip_seconds)

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        audio = pad(clips, np.float32, rounded(max(map(len, clips))))
        return unbatch(self._decode(audio, hotwords or self.hotwords.default))

    def align(self, clip: np.ndarray, tokens: list[int]) -> Hypothesis:
        """Finds the likeliest frames and durations of `tokens` in a [samples] clip."""
        arcs, frames = self._arcs(pad([clip], np.float32), pad([tokens], np.int32))
        path = best_path(arcs.numpy()[0, : int(frames[0]), : len(tokens) + 1], self.model.joiner.moves)
        return Hypothesis(tokens, path.frames, path.log_probs, path.durations, path.score)

    def chunker(self, hotwords: HotwordTables | None = None) -> Chunker:
        step: Callable = self._chunker.step
        return self._chunker._replace(step=functools.partial(step, hotwords=hotwords))

    @functools.cached_property
    def _chunker(self) -> Chunker:
        initial = self.decoder.initial_stream_state(self.hotwords.default)
        advance = self.model.chunk_samples(self.decoder.chunk or self.model.encoder.default_chunk)
        window = advance + self.model.frontend.lookahead
        traced = self._trace(
            lambda audio, state, hotwords: self.decoder.decode_chunk(audio, state, hotwords)[1:],
            Padded(tf.TensorSpec([1, window]), tf.TensorSpec([1], tf.int32)),
            (tf.nest.map_structure(tf.TensorSpec.from_tensor, initial[0]), search_state_spec(initial[1])),
            HotwordTables.spec(self.tokenizer.size),
        )

        def step(
            samples: np.ndarray, length: int, state: State, hotwords: HotwordTables | None = None
        ) -> tuple[ChunkLabels, State]:
            audio = Padded(samples[None], np.array([length], np.int32))
            results, state = traced(audio, state, hotwords or self.hotwords.default)
            return ChunkLabels.of(results), state

        return Chunker(window, advance, initial, step, getattr(self.model.frontend, "delay", 0))

    @functools.cached_property
    def _decode(self) -> Callable[[Padded, HotwordTables], SearchResults]:
        signature = Batch.spec().audio, HotwordTables.spec(self.tokenizer.size)
        return self._trace(lambda audio, hotwords: self.decoder.decode(audio, hotwords)[1], *signature)

    @functools.cached_property
    def _arcs(self) -> Callable[[Padded, Padded], tuple[tf.Tensor, tf.Tensor]]:
        def graph(audio: Padded, labels: Padded) -> tuple[tf.Tensor, tf.Tensor]:
            context = Context(chunk=self.decoder.chunk)
            encoded, predicted = self.decoder.encode(audio), self.model.predict(labels, context)
            return joint_scores(self.model.joiner, encoded, predicted, labels, context), encoded.lengths

        return self._trace(graph, Batch.spec().audio, Batch.spec().labels)

    def _trace(self, graph: Callable, *signature: Any) -> Callable:
        function = compile_step(graph, *signature)
        with self.config.active():
            function.get_concrete_function()
        return function
