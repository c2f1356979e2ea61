"""A run's checkpoint as an engine."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rnnt.data.loader import pad
from rnnt.decoding import BeamSearch, GreedySearch, Hypotheses, SearchOptions
from rnnt.decoding.alignment import best_path
from rnnt.decoding.search import rank
from rnnt.errors import UserError
from rnnt.inference.engine import Chunker, Emissions
from rnnt.losses import joint_scores
from rnnt.ops.compiling import compile_step
from rnnt.runs.folder import RunFolder
from rnnt.structs import Batch, Context, Padded, State

_log = logging.getLogger(__name__)

_USUAL_SEGMENT_SECONDS = 20.0
_STRETCH = 1.25  # Nearly every clip like the training clips is then heard whole, as in evaluation.


class RunEngine:
    """An `Engine` that also aligns. Each of its graphs is traced when it is first needed.

    Attributes:
        chunk: The attention chunk in encoder frames, or None for offline.
        checkpoint: Which weights were loaded, in words.
    """

    def __init__(
        self, folder: RunFolder, checkpoint: str | int | None, overrides: Sequence[str], options: SearchOptions
    ) -> None:
        self._folder, self.config = folder, folder.config(overrides)
        with self.config.active():
            recipe, self.model = folder.build_model()
            self.config.refuse_unused()
        self.tokenizer, self.normalizer = recipe.tokenizer, recipe.normalizer
        self.search = options.build(recipe.search, recipe.tokenizer, recipe.normalizer, self.model.joiner)
        self.chunk = self.model.chunk_frames(options.chunk_ms)
        self.checkpoint = folder.load_weights(self.model, checkpoint)
        self.sample_rate: int = self.model.frontend.sample_rate
        self.frame_seconds: float = self.model.frame_seconds
        self.batch_seconds = recipe.batch_seconds
        self.decodes_as_stream = self.chunk is not None and isinstance(self.search, GreedySearch)
        self.ranks = self.search.nbest if isinstance(self.search, BeamSearch) else None

    def segment_seconds(self) -> float:
        if clip_seconds := self._folder.record().get("clip_seconds"):
            return max(float(math.ceil(_STRETCH * clip_seconds)), 2.0)
        _log.info(
            "%s does not say how long the training clips were, so recordings are cut at %g s. "
            "--segment_seconds changes that.", self._folder.path, _USUAL_SEGMENT_SECONDS,
        )  # fmt: skip
        return _USUAL_SEGMENT_SECONDS

    def decode(self, clips: Sequence[np.ndarray]) -> list[list[Emissions]]:
        found, scores = tf.nest.map_structure(np.asarray, self._decode(pad(clips, np.float32)))
        return [
            [_emissions(found, (row, place), float(score)) for place, score in enumerate(ranked) if score != -math.inf]
            for row, ranked in enumerate(scores)
        ]

    def align(self, clip: np.ndarray, tokens: list[int]) -> Emissions:
        """The likeliest frames on which `tokens` are emitted."""
        arcs, frames = self._arcs(pad([clip], np.float32), pad([tokens], np.int32))
        path = best_path(arcs.numpy()[0, : int(frames[0]), : len(tokens) + 1], self.model.joiner.moves)
        return Emissions(tokens, path.frames, path.log_probs)

    def chunker(self) -> Chunker:
        self.model.check_streams()
        if not isinstance(self.search, GreedySearch):
            raise UserError(
                "A stream searches greedily. Leave out --beam, --nbest, --lm and --hotwords, "
                "or pass --beam=1 if the run's config names another search."
            )
        return self._chunker

    @functools.cached_property
    def _chunker(self) -> Chunker:
        model, search = self.model, self.search
        assert isinstance(search, GreedySearch)
        advance = model.chunk_samples(self.chunk or model.encoder.default_chunk)
        window, initial = advance + model.frontend.lookahead, (model.initial_state(1), search.initial_state(model, 1))

        def graph(audio: Padded, state: State) -> tuple[Hypotheses, State]:
            encoded, heard = model.encode_chunk(audio, state[0])
            found, searched = search.resume(model, encoded, state[1])
            return found, (heard, searched)

        audio = Padded(tf.TensorSpec([1, window]), tf.TensorSpec([1], tf.int32))
        traced = self._trace(graph, audio, tf.nest.map_structure(tf.TensorSpec.from_tensor, initial))

        def step(samples: np.ndarray, length: int, state: State) -> tuple[Emissions, State]:
            found, state = traced(Padded(samples[None], np.array([length], np.int32)), state)
            return _emissions(tf.nest.map_structure(np.asarray, found), (0,)), state

        return Chunker(window, advance, initial, step)

    @functools.cached_property
    def _decode(self) -> Callable[[Padded], tuple[Hypotheses, tf.Tensor]]:
        def graph(audio: Padded) -> tuple[Hypotheses, tf.Tensor]:
            encoded = self.model.encode(audio, Context(chunk=self.chunk))
            return rank(self.search, self.model, encoded, nbest=bool(self.ranks))

        return self._trace(graph, Batch.spec().audio)

    @functools.cached_property
    def _arcs(self) -> Callable[[Padded, Padded], tuple[tf.Tensor, tf.Tensor]]:
        def graph(audio: Padded, labels: Padded) -> tuple[tf.Tensor, tf.Tensor]:
            context = Context(chunk=self.chunk)
            encoded, predicted = self.model.encode(audio, context), self.model.predict(labels, context)
            return joint_scores(self.model.joiner, encoded, predicted, labels, context), encoded.lengths

        return self._trace(graph, Batch.spec().audio, Batch.spec().labels)

    def _trace(self, graph: Callable, *signature: Any) -> Callable:
        function = compile_step(graph, *signature)
        with self.config.active():
            function.get_concrete_function()
        return function


def _emissions(found: Hypotheses, place: tuple[int, ...], score: float = 0.0) -> Emissions:
    tokens, frames, log_probs = (
        part[place][: found.lengths[place]].tolist() for part in (found.tokens, found.frames, found.log_probs)
    )
    return Emissions(tokens, frames, log_probs, score)
