"""The end of a run from scratch: it scores the best checkpoint, tunes the search, and stores the `Outcome`."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from rnnt.data.corpus import Corpus
from rnnt.models import Transducer
from rnnt.recipe import ModelRecipe, Recipe, choose_set
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.evaluation import fusion_tuning
from rnnt.runners.evaluation.validation import Validation
from rnnt.runners.stepper import Stepper
from rnnt.runs.folder import RunFolder
from rnnt.runs.outcome import NGRAM_FILE, OUTCOME_FILE, ErrorRates, Outcome
from rnnt.scoring.error_rates import Scored, summarize

_log = logging.getLogger(__name__)

USELESS_CER = 0.7
"""A model above this has learnt nothing: fluent text that ignores the audio scores about as well."""

_EXAMPLES = 4
_TRAINING_SECONDS = 180.0
_TUNING_SECONDS = 300.0
_BEAM_COST = 2.5  # Of decoding with the beam and the n-gram, in greedy passes.
_TRACING_COST = 3.0  # Of building the n-gram and tracing its search, in traces of the greedy one.


@dataclasses.dataclass
class Conclusion:
    """Every host must make the same calls. Only the chief writes."""

    folder: RunFolder
    model_recipe: ModelRecipe
    model: Transducer
    stepper: Stepper
    validation: Validation
    hosts: Hosts
    recipe: Recipe

    @property
    def is_wanted(self) -> bool:
        return self.recipe.from_scratch and bool(self.validation.sets)

    def cost(self, real_time_factor: float, tracing_seconds: float) -> float:
        """Estimates the seconds that `write` takes, from what greedy evaluation costs."""
        if not self.is_wanted:
            return 0.0
        held_out = float(self._held_out().durations.sum())
        greedy = real_time_factor * (held_out + _TRAINING_SECONDS)
        if not self._builds_ngram():
            return greedy
        with_beam = held_out + fusion_tuning.TRIALS * min(held_out, _TUNING_SECONDS)
        return greedy + _BEAM_COST * real_time_factor * with_beam + _TRACING_COST * tracing_seconds

    def write(self) -> None:
        """Stores the outcome of the present step, unless the folder has it. The step must have been evaluated."""
        trainer = self.stepper.trainer
        stored = self.folder.outcome()
        is_current, ranking = self.hosts.exchange(
            [stored is not None and stored.step == trainer.step, self.folder.checkpoints.ranking()]
        )[0]
        if is_current or not ranking:
            return
        with trainer.substituted_weights(self.folder.checkpoints.weights(ranking[0])[0]):
            outcome = self._measure(ranking[0])
        if self.hosts.is_chief:
            outcome.write(self.folder.file(OUTCOME_FILE))

    def _measure(self, checkpoint: int) -> Outcome:
        evaluator = self.validation.evaluator
        held_out = self._held_out()
        results = evaluator.score(held_out)
        training = evaluator.score(self.stepper.data.original.sample(_TRAINING_SECONDS))
        outcome = Outcome(self.stepper.trainer.step, checkpoint, _rates(results), _rates(training), _examples(results))
        if not self._builds_ngram() or outcome.greedy.cer > USELESS_CER:
            return outcome
        tuner = self._tuner()
        fusion = tuner.tune(held_out.sample(_TUNING_SECONDS))
        results = tuner.score(held_out, fusion)
        outcome = dataclasses.replace(outcome, fusion=fusion, fused=_rates(results))
        return dataclasses.replace(outcome, examples=_examples(results)) if outcome.uses_ngram else outcome

    def _tuner(self) -> fusion_tuning.FusionTuner:
        path = self.folder.file(NGRAM_FILE)
        data = self.stepper.data
        if self.hosts.is_chief:
            _log.info("Building a %d-gram from the training text.", self.recipe.ngram_order)
            fusion_tuning.write_ngram(path, data.original, self.model_recipe, self.recipe.ngram_order)
        self.hosts.exchange(None)  # The others wait for the file.
        return fusion_tuning.FusionTuner(path, self.model_recipe, self.model, self.hosts, data.loader.skip_bad)

    def _builds_ngram(self) -> bool:
        return self.recipe.ngram_order > 0 and self.model_recipe.searches_greedily

    def _held_out(self) -> Corpus:
        sets = self.validation.sets
        return sets[choose_set("Recipe.best_set", self.recipe.best_set, sets)]


def _rates(results: Sequence[Scored]) -> ErrorRates:
    scores = summarize(results)
    return ErrorRates(scores["cer"], scores["wer"])


def _examples(results: Sequence[Scored]) -> list[tuple[str, str]]:
    rows = np.linspace(0, len(results), min(_EXAMPLES, len(results)), endpoint=False).astype(int)
    return [(results[row].reference, results[row].hypothesis) for row in rows]
