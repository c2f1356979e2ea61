"""Scores a corpus: each utterance exactly once, on any number of replicas and hosts."""

from rnnt.data.audio import read_utterance
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.loader import Loader
from rnnt.data.plan import Draws
from rnnt.data.text import is_pretrained
from rnnt.decoding.batching import batches_by_length
from rnnt.decoding.options import SearchOptions
from rnnt.decoding.pauses import trim_dead_air
from rnnt.models.transducer import Transducer
from rnnt.recipe import ModelRecipe
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.eval_runner import Decoded, EvalRunner
from rnnt.runners.faults.memory import naming_the_batch
from rnnt.scoring.error_rates import Alternative, Scored
from rnnt.scoring.normalization import Normalizer, default_normalization, scoring_normalizer
from rnnt.system.parallel import prefetch

_LESS_MEMORY = "Lower ModelRecipe.batch_seconds, or cut the longest recordings into segments."


class Evaluator:
    """Decodes corpora with a model, and pairs each hypothesis with its reference.

    Args:
        recipe: Gives the tokenizer, the normaliser, the search, the loss and the size of a batch.
        model: Built within the scope of `hosts.strategy`. Each call of `score` uses its weights as they are then.
        hosts: Share the batches out.
        skip_bad: Whether to leave out unreadable audio with a warning, rather than raise.
        options: Where the search differs from the recipe's.
        normalize: "model", "basic", "english" or "none". By default `default_normalization` chooses.

    Attributes:
        runner: The `EvalRunner`.
    """

    def __init__(
        self,
        recipe: ModelRecipe,
        model: Transducer,
        hosts: Hosts,
        skip_bad: bool = False,
        options: SearchOptions | None = None,
        normalize: str | None = None,
    ) -> None:
        self._recipe, self._hosts, self._skip_bad = recipe, hosts, skip_bad
        self._sample_rate, self._normalize = model.frontend.sample_rate, normalize
        options = options or SearchOptions()
        chunk = model.chunk_frames(options.chunk_ms)
        search = options.build(recipe.search, recipe.tokenizer, recipe.normalizer, model.joiner)
        with recipe.building():
            self.runner = EvalRunner(model, recipe.eval_loss(), search, hosts.strategy, chunk, bool(options.nbest))

    def normalization(self, corpus: Corpus) -> str:
        """Returns the name of the normalisation that `score` applies to this corpus."""
        recipe = self._recipe
        return self._normalize or default_normalization(recipe.tokenizer, recipe.normalizer, corpus.texts())

    def score(self, corpus: Corpus) -> list[Scored]:
        """Decodes each utterance whole. Every host must call it, and each gets all the results.

        Returns:
            A result for each readable utterance, in the corpus's order. Its loss is of the reference as training
            would tokenize it, whatever the normalisation.

        Raises:
            UserError: If audio is unreadable, without `skip_bad`.
            OutOfMemory: If a batch does not fit on its device.
        """
        recipe, hosts = self._recipe, self._hosts
        normalize = scoring_normalizer(self.normalization(corpus), recipe.normalizer)
        loader = Loader(corpus, recipe.encode, self._sample_rate, skip_bad=self._skip_bad)
        if is_pretrained(recipe.tokenizer):
            loader.read = lambda utterance, rate: trim_dead_air(read_utterance(utterance, rate), rate)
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
        from_all_hosts = sorted(row for share in hosts.exchange(found) for row in share)
        return [self._scored(corpus[index], Decoded(*row), normalize) for index, *row in from_all_hosts]

    def _scored(self, utterance: Utterance, decoded: Decoded, normalize: Normalizer) -> Scored:
        decode = self._recipe.tokenizer.decode
        nbest = tuple(Alternative(normalize(decode(tokens)), score) for tokens, score in decoded.nbest)
        reference, hypothesis = normalize(utterance.text), normalize(decode(decoded.tokens))
        return Scored(utterance.id, utterance.speaker, reference, hypothesis, decoded.loss, nbest)
