"""A run's checkpoint, or a pretrained model, as an engine."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rnnt.data.loader import pad
from rnnt.data.plan import batches_by_length
from rnnt.data.shapes import rounded
from rnnt.decoding import BeamSearch, GreedySearch, SearchOptions, SearchResults
from rnnt.decoding.alignment import best_path
from rnnt.decoding.backend import (
    Chunker,
    ChunkSearch,
    Window,
    asks_for_window,
    batch_spec,
    on_host,
    sliding_chunker,
    stack,
    unstack,
)
from rnnt.decoding.decoder import CallHotwords, Decoder, Hypothesis, unbatch
from rnnt.decoding.hotwords import HotwordTables
from rnnt.inference.recording import USUAL_SEGMENT_SECONDS, segment_seconds_for
from rnnt.losses import joint_scores
from rnnt.ops.graph import compile_step
from rnnt.pretrained.open import open_model
from rnnt.structs import Batch, Context, Padded, State

_log = logging.getLogger(__name__)


class RunEngine:
    """An `Engine` that also aligns. Each of its graphs is traced when it is first needed.

    It takes the arguments of `Recognizer.load`.

    Attributes:
        folder: What the model was loaded from.
        checkpoint: Which weights were loaded, in words.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        checkpoint: str | int | None,
        overrides: Sequence[str],
        options: SearchOptions,
    ) -> None:
        self.folder = open_model(model_dir)
        self.config = self.folder.config(overrides)
        with self.config.active():
            recipe, self.model = self.folder.build_model(for_inference=True)
            self.config.refuse_unused()
        self.tokenizer, self.normalizer = recipe.tokenizer, recipe.normalizer
        options = self.folder.search_options(options, recipe)
        search = options.build(recipe.search, recipe.tokenizer, recipe.normalizer, self.model.joiner)
        self.nbest = search.nbest if isinstance(search, BeamSearch) else None
        self.hotwords = CallHotwords(search, options, self.tokenizer, self.normalizer)
        self._options, self.slides = options, asks_for_window(options, self.model.can_stream)
        chunk = None if self.slides else self.model.chunk_frames(options.chunk_ms)
        self.decoder = Decoder(self.model, self.hotwords.search, chunk, bool(self.nbest))
        self.checkpoint = self.folder.load_weights(self.model, checkpoint)
        self.sample_rate: int = self.model.frontend.sample_rate
        self.frame_seconds: float = self.model.frame_seconds
        self.batch_seconds = recipe.batch_seconds
        self.decodes_as_stream = self.slides or (chunk is not None and isinstance(search, GreedySearch))

    def segment_seconds(self) -> float:
        if not (clip_seconds := self.folder.record().get("clip_seconds")):
            _log.info(
                "%s does not say how long the training clips were, so recordings are cut at %g s. "
                "--segment_seconds changes that.", self.folder.path, USUAL_SEGMENT_SECONDS,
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

    def chunker(self) -> Chunker:
        return self._chunker

    @functools.cached_property
    def _chunker(self) -> Chunker:
        model = self.model
        frame = tf.TensorSpec([model.encoder.width], model.encoder.compute_dtype)
        search = ChunkSearch(self.decoder, frame, self.tokenizer.size, self._trace)
        if self.slides or not model.can_stream:
            encode = functools.partial(self._encode_clips, self._trace(self.decoder.encode, Batch.spec().audio))
            return sliding_chunker(self, encode, search, self._options)
        advance = model.chunk_samples(self.decoder.chunk or model.encoder.default_chunk)
        initial, size = on_host(model.initial_state(1)), advance + model.frontend.lookahead

        def graph(audio: Padded, state: State) -> tuple[Padded, State]:
            encoded, state = model.encode_chunk(audio, state)
            return encoded._replace(values=model.encoder.cast(encoded.values)), state

        audio = Padded(tf.TensorSpec([None, size]), tf.TensorSpec([None], tf.int32))
        step = self._trace(graph, audio, batch_spec(initial, growing=False))

        def encode_chunks(windows: Sequence[Window]) -> list[tuple[np.ndarray, State]]:
            samples, states = pad([each.samples for each in windows], np.float32, size), [x.state for x in windows]
            encoded, state = step(samples, stack(states))
            return list(zip(_rows(encoded), unstack(state, len(windows)), strict=True))

        delay = getattr(model.frontend, "delay", 0)
        return search.after(encode_chunks, initial, advance=advance, after=size - advance, delay=delay)

    def _encode_clips(self, encode: Callable[[Padded], Padded], clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        lengths, frames = np.array(list(map(len, clips))), dict[int, np.ndarray]()
        for rows in batches_by_length(lengths / self.sample_rate, self.batch_seconds):
            encoded = encode(pad([clips[row] for row in rows], np.float32, rounded(int(lengths[rows].max()))))
            frames.update(zip(rows.tolist(), _rows(encoded), strict=True))
        return [frames[row] for row in range(len(clips))]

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


def _rows(padded: Padded) -> list[np.ndarray]:
    return [row[:length] for row, length in zip(padded.values.numpy(), padded.lengths.numpy(), strict=True)]
