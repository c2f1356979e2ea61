"""Scores a corpus: each utterance exactly once, on any number of replicas and hosts."""

from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.loader import Loader, prefetch
from rnnt.data.plan import Draws
from rnnt.decoding.batching import batches_by_length
from rnnt.decoding.options import SearchOptions
from rnnt.models.transducer import Transducer
from rnnt.recipe import ModelRecipe
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.eval_runner import Decoded, EvalRunner
from rnnt.runners.faults.memory import naming_the_batch
from rnnt.scoring.error_rates import Alternative, Scored

_LESS_MEMORY = "Lower ModelRecipe.batch_seconds, or cut the longest recordings into segments."


class Evaluator:
    def __init__(
        self,
        recipe: ModelRecipe,
        model: Transducer,
        hosts: Hosts,
        skip_bad: bool = False,
        options: SearchOptions | None = None,
    ) -> None:
        self._recipe, self._hosts, self._skip_bad = recipe, hosts, skip_bad
        self._sample_rate = model.frontend.sample_rate
        options = options or SearchOptions()
        chunk = model.chunk_frames(options.chunk_ms)
        search = options.build(recipe.search, recipe.tokenizer, recipe.normalizer, model.joiner)
        with recipe.building():
            self.runner = EvalRunner(model, recipe.eval_loss(), search, hosts.strategy, chunk, bool(options.nbest))

    def score(self, corpus: Corpus) -> list[Scored]:
        """A result for each utterance, in the corpus's order. Every host must call it, and each gets them all."""
        recipe, hosts = self._recipe, self._hosts
        loader = Loader(corpus, recipe.encode, self._sample_rate, skip_bad=self._skip_bad)
        budget = recipe.batch_seconds * hosts.local_replicas
        if recipe.static_shapes:
            labels = loader.label_counts()
            loader.shapes = recipe.static_shapes.ladder(corpus.durations, labels, [1], budget, hosts.local_replicas)
        planned = batches_by_length(corpus.durations, budget, corpus.text_lengths, bool(loader.shapes))
        mine = [Draws.plain(indices) for indices in planned[hosts.index :: hosts.count]]
        found: list[tuple[int, float, list[int], list]] = []
        with prefetch(lambda draws: loader.batches(draws, hosts.local_replicas), mine) as loaded:
            for draws in mine:
                with hosts.watchdog.watching("waiting for data"):
                    batches = next(loaded)
                with (
                    hosts.watchdog.watching("evaluating", slow=not self.runner.traces or bool(loader.shapes)),
                    naming_the_batch(batches, self._sample_rate, _LESS_MEMORY),
                ):
                    decoded = self.runner.step(batches)
                for part, batch, rows in zip(draws.split(len(batches)), batches, decoded, strict=True):
                    real = zip(part.indices.tolist(), batch.weights, rows, strict=False)
                    found += [(index, *row) for index, weight, row in real if weight]
        everyones = sorted(row for share in hosts.exchange(found) for row in share)
        return [self._scored(corpus[index], Decoded(*row)) for index, *row in everyones]

    def _scored(self, utterance: Utterance, decoded: Decoded) -> Scored:
        reference, decode = self._recipe.normalizer(utterance.text), self._recipe.tokenizer.decode
        nbest = tuple(Alternative(decode(tokens), score) for tokens, score in decoded.nbest)
        return Scored(utterance.id, utterance.speaker, reference, decode(decoded.tokens), decoded.loss, nbest)
