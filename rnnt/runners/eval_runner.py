"""The compiled, distributed decode and loss steps of evaluation."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.search import Search, rank
from rnnt.losses.base import Loss
from rnnt.models.transducer import Transducer
from rnnt.ops.compiling import compile_step
from rnnt.runners.distribute import replicas
from rnnt.structs import Batch, Context, Padded


class Decoded(NamedTuple):
    loss: float
    tokens: list[int]
    nbest: list[tuple[list[int], float]]
    """Tokens with their scores, best first; empty unless asked for."""


class _Found(NamedTuple):
    """[B, N, U] tokens, and their [B, N] lengths and scores."""

    tokens: tf.Tensor
    lengths: tf.Tensor
    scores: tf.Tensor


class EvalRunner:
    """Scores and decodes batches. Replicas never talk to each other here, so hosts may take unequal shares.

    Args:
        chunk: The encoder's attention chunk in frames; None is offline.
        nbest: Whether to return all that a beam search ranks.

    Attributes:
        traces: How often the decode step was traced.
        seconds: Spent in the front end, the encoder and the search. The loss and start-up do not count.
        samples: Of the audio decoded in that time.
    """

    def __init__(
        self,
        model: Transducer,
        loss: Loss,
        search: Search,
        strategy: tf.distribute.Strategy | None = None,
        chunk: int | None = None,
        nbest: bool = False,
    ) -> None:
        self.traces, self.seconds, self.samples = 0, 0.0, 0
        self._model, self._loss, self._search, self._chunk = model, loss, search, chunk
        self._nbest = nbest and isinstance(search, BeamSearch)
        self._strategy = strategy or tf.distribute.get_strategy()
        spec, count = Batch.spec(), replicas.local_count(self._strategy)
        encoded = Padded(tf.TensorSpec([None, None, model.encoder.width], model.encoder.compute_dtype), spec.keys)
        self._compiled = compile_step(self._decode, (spec.audio,) * count)
        self._compiled_loss = compile_step(self._score, ((encoded, spec.labels),) * count)

    def step(self, batches: Sequence[Batch]) -> list[list[Decoded]]:
        """Takes one batch for each of this host's replicas, and returns a result for each row of each."""
        audio = tuple(batch.audio for batch in batches)
        if not self.traces:
            tf.nest.map_structure(np.asarray, self._compiled(audio))  # The first call also optimises the graph.
        began = time.perf_counter()
        encoded, found = zip(*self._compiled(audio), strict=True)
        found = tf.nest.map_structure(np.asarray, found)
        self.seconds += time.perf_counter() - began
        self.samples += sum(int(np.sum(part.lengths)) for part in audio)
        losses = self._compiled_loss(tuple(zip(encoded, (batch.labels for batch in batches), strict=True)))
        return [
            [self._decoded(*row) for row in zip(loss.numpy(), *part, strict=True)]
            for loss, part in zip(losses, found, strict=True)
        ]

    def _decode(self, shards: tuple[Padded, ...]) -> tuple:
        def on_replica(audio: Padded) -> tuple[Padded, _Found]:
            encoded = self._model.encode(audio, Context(chunk=self._chunk))
            encoded = encoded._replace(values=self._model.encoder.cast(encoded.values))
            ranked, scores = rank(self._search, self._model, encoded, self._nbest)
            return encoded, _Found(ranked.tokens, ranked.lengths, scores)

        self.traces += 1
        return replicas.run(self._strategy, on_replica, each=shards)

    def _score(self, shards: tuple[tuple[Padded, Padded], ...]) -> tuple:
        def on_replica(shard: tuple[Padded, Padded]) -> tf.Tensor:
            (encoded, labels), model, context = shard, self._model, Context(chunk=self._chunk)
            return self._loss(encoded, model.predict(labels, context), labels, model.joiner, context)[0]

        return replicas.run(self._strategy, on_replica, each=shards)

    def _decoded(self, loss: np.floating, tokens: np.ndarray, lengths: np.ndarray, scores: np.ndarray) -> Decoded:
        texts = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
        nbest = [(text, score) for text, score in zip(texts, scores.tolist(), strict=True) if score > -math.inf]
        return Decoded(float(loss), texts[0], nbest if self._nbest else [])
