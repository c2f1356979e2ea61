"""Evaluation of the weights that are being trained: on request, and as a hook on the recipe's schedule."""

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from rnnt.data.corpus import Corpus
from rnnt.errors import UserError
from rnnt.metrics import Row
from rnnt.recipe import choose_set, named_sets
from rnnt.runners.eval_runner import Inspector
from rnnt.runners.evaluator import Evaluator
from rnnt.runners.hooks.base import Hook, Scores
from rnnt.runners.hooks.checkpoint import Checkpointing
from rnnt.runners.strategy import Hosts
from rnnt.runners.tensorboard import Examples, describe_scores
from rnnt.runners.train_runner import Update
from rnnt.scoring.wer import summarize

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)


class Validation:
    """A run's evaluation sets, and the means to score and inspect its model on them or on others.

    Attributes:
        sets: The corpora of EVAL_DATA, by name.
        evaluator: Decodes and scores a corpus.
        inspector: Aligns one utterance.
    """

    def __init__(
        self, sets: Mapping[str, Corpus], evaluator: Evaluator, inspector: Inspector, load: Callable[[Any], Corpus]
    ) -> None:
        self.sets, self.evaluator, self.inspector, self._load = sets, evaluator, inspector, load

    def corpora(self, data: Any) -> Mapping[str, Corpus]:
        """Returns the sets of `data` by name, or for None those of EVAL_DATA."""
        sets = self.sets if data is None else {name: self._load(each) for name, each in named_sets(data).items()}
        if not sets:
            raise UserError("There is nothing to evaluate on. Set EVAL_DATA, or pass a corpus.")
        return sets

    def evaluate(self, data: Any) -> dict[str, Any]:
        """Returns what `Runner.evaluate` does. Every host must call it."""
        scores = {name: summarize(self.evaluator.score(corpus)) for name, corpus in self.corpora(data).items()}
        first = next(iter(scores.values()))
        return _TwoViews(scores, first) if isinstance(data, Mapping) else _TwoViews(first, scores)


class _TwoViews(dict):
    """A dict that also answers the keys of another: scores by set and those of the first set are both looked up."""

    def __init__(self, listed: Mapping[str, Any] = {}, unlisted: Mapping[str, Any] = {}) -> None:
        super().__init__(listed)
        self._unlisted = unlisted

    def __missing__(self, key: str) -> Any:
        return self._unlisted[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._unlisted

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class ScheduledEvaluation(Hook):
    """Every `Recipe.eval_every` steps and at the last, saves a checkpoint, scores it, and tells the other hooks.

    Args:
        write: Takes each set's row of metrics.
    """

    def __init__(
        self,
        validation: Validation,
        checkpointing: Checkpointing,
        hosts: Hosts,
        examples: Examples,
        write: Callable[[Row], None],
    ) -> None:
        self._validation, self._checkpointing, self._hosts = validation, checkpointing, hosts
        self._examples, self._write = examples, write

    def on_start(self, runner: "Runner") -> None:
        recipe, sets, longest = runner.recipe, self._validation.sets, self._validation.evaluator.whole_seconds
        if sets and recipe.best_metric == "loss":
            name = choose_set("Recipe.best_set", recipe.best_set, sets)
            if sets[name].durations.min() > longest:
                raise UserError(
                    f"Recipe.best_metric is 'loss', but each utterance of the set {name!r} lasts over {longest:g} s, "
                    "so it is cut and has no loss. Pass --gin.Recipe.best_metric=wer."
                )
        self._evaluate_if_due(runner)  # The last process may have ended between a checkpoint and its evaluation.

    def on_update(self, runner: "Runner", update: Update) -> None:
        if not update.stop or runner.step == runner.until:  # After a signal there is no time to spare.
            self._evaluate_if_due(runner)

    def _evaluate_if_due(self, runner: "Runner") -> None:
        recipe, step = runner.recipe, runner.step
        due = step % recipe.eval_every == 0 or step == recipe.train_steps
        if due and (step or (recipe.evaluate_source and runner.until)):
            self.evaluate(runner)

    def evaluate(self, runner: "Runner") -> None:
        """Saves and scores the present step, unless that has been done or there is nothing to score it on."""
        recipe, step, sets = runner.recipe, runner.step, self._validation.sets
        checkpoints = self._checkpointing.checkpoints
        if not sets:
            return
        if self._checkpointing.saved_step != step:
            self._checkpointing.save(wait=False)
        if self._hosts.exchange(checkpoints.is_scored(step))[0]:
            return
        scores = self._score(runner)
        for name, score in scores.items():
            _log.info("step %d, %s: %s", step, name, describe_scores(score))
            self._write({"split": "eval", "step": step, "set": name, **score})
        if runner.is_chief:
            self._checkpointing.wait()
            best = choose_set("Recipe.best_set", recipe.best_set, sets)
            checkpoints.annotate(step, scores[best] | {"data": sets[best].fingerprint(), "metric": recipe.best_metric})
        runner._call_hooks("on_evaluation", scores)

    def _score(self, runner: "Runner") -> Scores:
        sets = self._validation.sets
        with runner.trainer.averaged_weights():
            results = {name: self._validation.evaluator.score(corpus) for name, corpus in sets.items()}
            with self._hosts.watchdog.watching("drawing examples", slow=True):
                for name, corpus in sets.items():
                    self._examples.show(runner.step, name, corpus, results[name])
        return {name: summarize(scored) for name, scored in results.items()}
