"""Scores a corpus: each utterance exactly once, on any number of replicas and hosts."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rnnt.data.audio import read_utterance
from rnnt.data.audio.vad import trim_dead_air
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.loader import Loader, pad
from rnnt.data.plan import Draws, batches_by_length
from rnnt.data.problems import SkipLog
from rnnt.data.shapes import Rounding, rounded
from rnnt.data.text import is_pretrained
from rnnt.decoding.options import SearchOptions
from rnnt.decoding.transcript import best_continuations
from rnnt.errors import UserError
from rnnt.inference.recording import WHOLE_SECONDS, Recording, segment_seconds_for
from rnnt.models.transducer import Transducer
from rnnt.recipe import ModelRecipe
from rnnt.runners.eval_runner import Decoded, EvalRunner
from rnnt.runners.faults import naming_the_batch
from rnnt.runners.strategy import Hosts
from rnnt.scoring.wer import Alternative, Normalizer, Scored, default_normalization, scoring_normalizer
from rnnt.structs import Batch
from rnnt.system import parallel
from rnnt.system.parallel import prefetch

_log = logging.getLogger(__name__)


_LESS_MEMORY = "Lower ModelRecipe.batch_seconds, or cut the longest recordings into segments."

_Found = tuple[int, float | None, list[Decoded]]
"""An utterance's index, its loss, and the result of each of its segments."""


class Evaluator:
    """Decodes corpora with a model, and pairs each hypothesis with its reference.

    Args:
        recipe: Gives the tokenizer, the normaliser, the search, the loss and the size of a batch.
        model: Built within the scope of `hosts.strategy`. Each call of `score` uses its weights as they are then.
        hosts: Fraction the batches out.
        skip_bad: Whether to leave out unreadable audio with a warning, rather than raise.
        options: Where the search differs from the recipe's.
        normalize: "model", "basic", "english" or "none". By default `default_normalization` chooses.
        clip_seconds: The length that nearly all training clips stay within, from which a segment's follows.
        segment_seconds: If given, every longer utterance is cut into segments of at most this length.

    Attributes:
        runner: The `EvalRunner`.
        whole_seconds: A longer utterance is cut at its pauses, and has no loss.
    """

    def __init__(
        self,
        recipe: ModelRecipe,
        model: Transducer,
        hosts: Hosts,
        skip_bad: bool = False,
        options: SearchOptions | None = None,
        normalize: str | None = None,
        clip_seconds: float | None = None,
        segment_seconds: float | None = None,
    ) -> None:
        self._recipe, self._hosts, self._skip_bad = recipe, hosts, skip_bad
        self._sample_rate, self._normalize = model.frontend.sample_rate, normalize
        options = options or SearchOptions()
        self._nbest, self._segment_seconds = options.nbest or 0, segment_seconds or segment_seconds_for(clip_seconds)
        self.whole_seconds = segment_seconds or max(self._segment_seconds, WHOLE_SECONDS)
        chunk = model.chunk_frames(options.chunk_ms)
        search = options.build(recipe.search, recipe.tokenizer, recipe.normalizer, model.joiner)
        with recipe.building():
            self.runner = EvalRunner(model, recipe.eval_loss(), search, hosts.strategy, chunk, bool(options.nbest))

    def normalization(self, corpus: Corpus) -> str:
        """Returns the name of the normalisation that `score` applies to this corpus."""
        recipe = self._recipe
        return self._normalize or default_normalization(recipe.tokenizer, recipe.normalizer, corpus.texts())

    def score(self, corpus: Corpus) -> list[Scored]:
        """Decodes each utterance. Every host must call it, and each gets all the results.

        Returns:
            A result for each readable utterance, in the corpus's order. Its loss is of the reference as training
            would tokenize it, whatever the normalisation; or None if it lasts longer than `whole_seconds`.

        Raises:
            UserError: If audio is unreadable, without `skip_bad`.
            OutOfMemory: If a batch does not fit on its device.
        """
        normalize = scoring_normalizer(self.normalization(corpus), self._recipe.normalizer)
        is_long, skip_log = corpus.durations > self.whole_seconds, SkipLog()
        found = [
            *self._in_segments(corpus, np.flatnonzero(is_long), skip_log),
            *self._whole(corpus, np.flatnonzero(~is_long), skip_log),
        ]
        skip_log.summarize()
        from_all_hosts = sorted(row for share in self._hosts.exchange(found) for row in share)
        return [self._scored(corpus[index], loss, segments, normalize) for index, loss, segments in from_all_hosts]

    def _whole(self, corpus: Corpus, indices: np.ndarray, skip_log: SkipLog) -> Iterator[_Found]:
        """Decodes this host's share of those utterances."""
        if not len(indices):
            return
        recipe, hosts, durations = self._recipe, self._hosts, corpus.durations[indices]
        loader = Loader(corpus, recipe.encode, self._sample_rate, skip_bad=self._skip_bad, skip_log=skip_log)
        loader.rounding = Rounding()
        if is_pretrained(recipe.tokenizer):
            loader.read = lambda utterance, rate: trim_dead_air(read_utterance(utterance, rate), rate)
        budget = recipe.batch_seconds * hosts.local_replicas
        if recipe.static_shapes:
            labels = loader.label_counts()[indices]
            loader.shapes = recipe.static_shapes.ladder(durations, labels, [1], budget, hosts.local_replicas)
        planned = batches_by_length(durations, budget, corpus.text_lengths[indices], bool(loader.shapes))
        mine = [Draws.plain(indices[rows]) for rows in planned[hosts.index :: hosts.count]]
        with prefetch(lambda draws: loader.batches(draws, hosts.local_replicas), mine) as loaded:
            for draws in mine:
                with hosts.watchdog.watching("waiting for data"):
                    batches = next(loaded)
                for part, batch, rows in zip(draws.split(len(batches)), batches, self._step(batches), strict=True):
                    real = zip(part.indices.tolist(), batch.weights, rows, strict=False)
                    yield from ((index, row.loss, [row]) for index, weight, row in real if weight)

    def _in_segments(self, corpus: Corpus, indices: np.ndarray, skip_log: SkipLog) -> Iterator[_Found]:
        """Cuts and decodes this host's share of those utterances."""
        recipe, hosts, rate, seconds = self._recipe, self._hosts, self._sample_rate, self._segment_seconds
        if len(indices):
            _log.info(
                "Utterances over %g s (%d of %d) are cut into segments of up to %g s, and left out of the loss.",
                self.whole_seconds, len(indices), len(corpus), seconds,
            )  # fmt: skip
        is_static = bool(recipe.static_shapes)
        decoder = SegmentDecoder(self._step, rate, seconds, recipe.batch_seconds, hosts.local_replicas, is_static)
        for index in indices[hosts.index :: hosts.count].tolist():
            try:
                with hosts.watchdog.watching("waiting for data"):
                    recording = Recording(corpus[index], None, rate, seconds, is_pretrained(recipe.tokenizer))
                yield index, None, list(decoder.decode(recording))
            except UserError as error:
                if not self._skip_bad:
                    raise
                skip_log.add(error)

    def _step(self, batches: Sequence[Batch]) -> list[list[Decoded]]:
        compiling = not self.runner.traces or bool(self._recipe.static_shapes)
        with (
            self._hosts.watchdog.watching("evaluating", slow=compiling),
            naming_the_batch(batches, self._sample_rate, _LESS_MEMORY),
        ):
            return self.runner.step(batches)

    def _scored(
        self, utterance: Utterance, loss: float | None, segments: Sequence[Sequence], normalize: Normalizer
    ) -> Scored:
        """Each segment is a `Decoded`, which comes from another host as a plain list."""
        decode = self._recipe.tokenizer.decode
        hypothesis = " ".join(decode(tokens) for _, tokens, _ in segments)
        ranked = [[Alternative(decode(tokens), score) for tokens, score in nbest] for _, _, nbest in segments]
        best = functools.reduce(functools.partial(best_continuations, count=self._nbest), ranked) if ranked else []
        nbest = tuple(Alternative(normalize(each.text), each.score) for each in best)
        return Scored(utterance.id, utterance.speaker, normalize(utterance.text), normalize(hypothesis), loss, nbest)


_POOLED_BATCHES = 8  # So much audio is held, and sorted by length, at a time.


class SegmentDecoder:
    """Batches a recording's segments for an `EvalRunner`. Its memory does not grow with the recording.

    Args:
        step: `EvalRunner.step`.
        sample_rate: The model's.
        segment_seconds: No segment is longer.
        batch_seconds: The most padded audio for one replica.
        replicas: Of this host.
        static_shapes: Whether to pad every batch to the same shape.
    """

    def __init__(
        self,
        step: Callable[[Sequence[Batch]], list[list[Decoded]]],
        sample_rate: int,
        segment_seconds: float,
        batch_seconds: float,
        replicas: int,
        static_shapes: bool,
    ) -> None:
        self._step, self._sample_rate, self._replicas = step, sample_rate, replicas
        self._budget, self._rows = batch_seconds * replicas, max(int(batch_seconds // segment_seconds), 1)
        self._static_samples = math.ceil(segment_seconds * sample_rate) if static_shapes else None

    def decode(self, recording: Recording) -> Iterator[Decoded]:
        """Yields the result of each segment in order. Its loss is of no labels, and means nothing."""
        for pool in parallel.blocks(recording.clips(), _POOLED_BATCHES * self._rows * self._replicas):
            decoded: dict[int, Decoded] = {}
            for rows in self._plan(np.array([len(clip.samples) for clip in pool]) / self._sample_rate):
                parts = np.array_split(rows, self._replicas)
                results = self._step([self._batch([pool[row].samples for row in part]) for part in parts])
                for part, found in zip(parts, results, strict=True):
                    decoded.update(zip(part.tolist(), found, strict=False))
            yield from (decoded[row] for row in range(len(pool)))

    def _plan(self, seconds: np.ndarray) -> list[np.ndarray]:
        if self._static_samples:
            return np.array_split(np.arange(len(seconds)), math.ceil(len(seconds) / self._rows / self._replicas))
        return batches_by_length(seconds, self._budget)

    def _batch(self, clips: list[np.ndarray]) -> Batch:
        """It has at least one row, which may be filler."""
        rows = self._rows if self._static_samples else max(len(clips), 1)
        samples = self._static_samples or rounded(max(map(len, clips), default=1))
        audio = pad([*clips, *[[]] * (rows - len(clips))], np.float32, samples)
        weights = (np.arange(rows) < len(clips)).astype(np.float32)
        return Batch(audio, pad([[]] * rows, np.int32), weights, np.zeros(rows, np.int32))
