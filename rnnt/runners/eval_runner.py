"""The compiled, distributed decode and loss steps of evaluation."""

import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.data.audio import read_utterance
from rnnt.data.corpus import Utterance
from rnnt.decoding import GreedySearch, Search
from rnnt.decoding.decoder import Decoder, Hypothesis, unbatch
from rnnt.decoding.search import SearchLike
from rnnt.losses import joint_scores, lattice_scores
from rnnt.losses.base import Loss
from rnnt.models.transducer import Transducer
from rnnt.ops.graph import compile_step
from rnnt.recipe import ModelRecipe
from rnnt.runners.strategy import local_replica_count, run_on_replicas
from rnnt.structs import Batch, Context, Padded

_WARM_UP_SAMPLES = 4000


class Decoded(NamedTuple):
    """One utterance's result.

    Attributes:
        loss: Of its labels.
        tokens: The best hypothesis.
        nbest: Tokens with their scores, best first; empty unless asked for.
    """

    loss: float
    tokens: list[int]
    nbest: list[tuple[list[int], float]]


class EvalRunner:
    """Scores and decodes batches. Replicas never talk to each other here, so hosts may take unequal shares.

    Args:
        model: Built within the strategy's scope.
        loss: Gives each utterance's loss, from the encoder frames that the search used.
        search: A `Search`, or a function from the model and [B, T, D] encoder frames to `Hypotheses`.
        strategy: By default the current one.
        chunk: The encoder's attention chunk in frames; None is offline.
        nbest: Whether to return all the hypotheses that the search ranks.

    Attributes:
        traces: How often the decode step was traced.
        seconds: Spent in the front end, the encoder and the search. The loss and start-up do not count.
        samples: Of the audio decoded in that time.
    """

    def __init__(
        self,
        model: Transducer,
        loss: Loss,
        search: SearchLike,
        strategy: tf.distribute.Strategy | None = None,
        chunk: int | None = None,
        nbest: bool = False,
    ) -> None:
        self.traces, self.seconds, self.samples = 0, 0.0, 0
        ranks = isinstance(search, Search) and not isinstance(search, GreedySearch)
        self._decoder, self._loss = Decoder(model, search, chunk, nbest and ranks), loss
        self._strategy = strategy or tf.distribute.get_strategy()
        spec, count = Batch.spec(), local_replica_count(self._strategy)
        encoded = Padded(tf.TensorSpec([None, None, model.encoder.width], model.encoder.compute_dtype), spec.keys)
        self._compiled = compile_step(self._decode, (spec.audio,) * count)
        self._compiled_loss = compile_step(self._score, ((encoded, spec.labels),) * count)

    def step(self, batches: Sequence[Batch]) -> list[list[Decoded]]:
        """Decodes and scores one batch on each of this host's replicas. Call it outside any `tf.function`.

        Args:
            batches: One for each replica, with [B, S] audio and [B, U] labels. Their shapes may differ.

        Returns:
            For each batch, a `Decoded` for each of its rows, filler rows included: the `loss`, the best hypothesis's
            `tokens`, and `nbest`, a list of (tokens, score) that is empty unless it was asked for.
        """
        audio = tuple(batch.audio for batch in batches)
        if not self.traces:  # The first call traces and optimises the graph, which must not count as decoding.
            silence = Padded(np.zeros([1, _WARM_UP_SAMPLES], np.float32), np.array([_WARM_UP_SAMPLES], np.int32))
            tf.nest.map_structure(np.asarray, self._compiled((silence,) * len(audio)))
        began = time.perf_counter()
        encoded, results = zip(*self._compiled(audio), strict=True)
        hypotheses = [unbatch(part) for part in results]
        self.seconds += time.perf_counter() - began
        self.samples += sum(int(np.sum(part.lengths)) for part in audio)
        losses = self._compiled_loss(tuple(zip(encoded, (batch.labels for batch in batches), strict=True)))
        return [
            [self._decoded(*row) for row in zip(loss.numpy().tolist(), part, strict=True)]
            for loss, part in zip(losses, hypotheses, strict=True)
        ]

    def _decode(self, shards: tuple[Padded, ...]) -> tuple:
        self.traces += 1
        return run_on_replicas(self._strategy, lambda audio: self._decoder.decode(audio), each=shards)

    def _score(self, shards: tuple[tuple[Padded, Padded], ...]) -> tuple:
        def on_replica(shard: tuple[Padded, Padded]) -> tf.Tensor:
            (encoded, labels), model, context = shard, self._decoder.model, Context(chunk=self._decoder.chunk)
            return self._loss(encoded, model.predict(labels, context), labels, model.joiner, context)[0]

        return run_on_replicas(self._strategy, on_replica, each=shards)

    def _decoded(self, loss: float, ranked: list[Hypothesis]) -> Decoded:
        nbest = [(each.tokens, each.score) for each in ranked] if self._decoder.nbest else []
        return Decoded(loss, ranked[0].tokens, nbest)


@dataclasses.dataclass(frozen=True, repr=False)
class Lattice:
    """One utterance under a model. `rnnt.plots.alignment` draws it.

    Attributes:
        features: [frames, bins] the encoder's input.
        tokens: The U pieces of the transcript.
        occupancy: [T, U+1] the probability that the alignment is on frame t with u tokens emitted.
    """

    utterance: Utterance
    samples: np.ndarray
    sample_rate: int
    features: np.ndarray
    tokens: list[str]
    occupancy: np.ndarray
    frame_seconds: float


class Inspector:
    def __init__(self, recipe: ModelRecipe, model: Transducer) -> None:
        self._recipe, self._model = recipe, model
        self._compiled = compile_step(self._inspect, tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32))

    def lattice(self, utterance: Utterance) -> Lattice:
        model, labels = self._model, self._recipe.encode(utterance.text)
        samples = read_utterance(utterance, model.frontend.sample_rate)
        features, occupancy = (x.numpy() for x in self._compiled(samples, np.array(labels, np.int32)))
        tokens = [self._recipe.tokenizer.pieces[label] for label in labels]
        return Lattice(utterance, samples, model.frontend.sample_rate, features, tokens, occupancy, model.frame_seconds)

    def _inspect(self, samples: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        model, context = self._model, Context()
        audio, labels = (Padded(x[None], tf.shape(x)) for x in (samples, tokens))
        features = model.frontend(audio)
        encoded = model.encoder(features, context)
        arcs = joint_scores(model.joiner, encoded, model.predict(labels, context), labels, context)
        occupancy = lattice_scores(arcs, encoded.lengths, labels.lengths, model.joiner.moves).occupancy
        return features.values[0], tf.reduce_sum(occupancy[0], axis=-1)
