"""Scores a corpus: each utterance exactly once, on any number of replicas and hosts."""

import functools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from rnnt.data.audio import read_utterance
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.loader import Loader
from rnnt.data.plan import Draws
from rnnt.data.shapes import Rounding
from rnnt.data.skipping import SkipLog
from rnnt.data.text import is_pretrained
from rnnt.decoding.batching import batches_by_length
from rnnt.decoding.options import SearchOptions
from rnnt.decoding.pauses import trim_dead_air
from rnnt.decoding.recording import WHOLE_SECONDS, Recording, segment_seconds_for
from rnnt.decoding.transcript import best_continuations
from rnnt.errors import UserError
from rnnt.models.transducer import Transducer
from rnnt.recipe import ModelRecipe
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.eval_runner import Decoded, EvalRunner
from rnnt.runners.evaluation.long_form import SegmentDecoder
from rnnt.runners.faults.memory import naming_the_batch
from rnnt.scoring.error_rates import Alternative, Scored
from rnnt.scoring.normalization import Normalizer, default_normalization, scoring_normalizer
from rnnt.structs import Batch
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
        hosts: Share the batches out.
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
