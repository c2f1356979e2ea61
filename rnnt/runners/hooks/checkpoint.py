"""The hooks that save checkpoints and score them, on the recipe's schedule."""

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import gin
import numpy as np

from rnnt.errors import UserError
from rnnt.recipe import choose_set
from rnnt.runners.hooks.base import Hook
from rnnt.runners.tensorboard import describe_scores
from rnnt.runners.train_runner import Update
from rnnt.scoring.wer import Scored, summarize

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)

_MAX_EXAMPLE_SECONDS = 20  # A longer utterance would make a poor picture.


@gin.register
class Checkpointing(Hook):
    """Saves every `Recipe.checkpoint_every` steps and `Recipe.checkpoint_minutes`, and as training ends."""

    def on_start(self, runner: "Runner") -> None:
        self._saved_step = runner.saved_step
        self._saved_at = time.monotonic()

    def on_update(self, runner: "Runner", update: Update) -> None:
        if runner.saved_step != self._saved_step:  # Any hook's save restarts the clock.
            self.on_start(runner)
        minutes = runner.recipe.checkpoint_minutes
        is_late = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        is_due = is_late or runner.step % runner.recipe.checkpoint_every == 0
        if (is_due and update.applied) or update.stop or runner.step == runner.until:
            self._save_once(runner)

    def on_end(self, runner: "Runner") -> None:
        self._save_once(runner)

    def on_error(self, runner: "Runner", error: BaseException) -> None:
        if isinstance(error, UserError):  # Bad audio is no reason to lose the updates before it.
            self._save_once(runner)

    def _save_once(self, runner: "Runner") -> None:
        if runner.step not in (0, runner.saved_step):
            runner.save(wait=False)


@gin.register
class Validation(Hook):
    """Saves and scores a checkpoint every `Recipe.eval_every` steps and at the last, and calls each `on_evaluation`.

    TensorBoard gets `Recipe.examples` utterances of each set, the same ones each time.
    """

    def __init__(self) -> None:
        self._with_audio: set[str] = set()

    def on_start(self, runner: "Runner") -> None:
        recipe = runner.recipe
        if runner.eval_sets and recipe.best_metric == "loss":
            name = choose_set("Recipe.best_set", recipe.best_set, runner.eval_sets)
            longest = runner.evaluator.whole_seconds
            if runner.eval_sets[name].durations.min() > longest:
                raise UserError(
                    f"Recipe.best_metric is 'loss', but each utterance of the set {name!r} lasts over {longest:g} s, "
                    "so it is cut and has no loss. Pass --gin.Recipe.best_metric=wer."
                )
        self._evaluate_if_due(runner)  # The last process may have ended between a checkpoint and its evaluation.

    def on_update(self, runner: "Runner", update: Update) -> None:
        if not update.stop or runner.step == runner.until:  # After a signal there is no time to spare.
            self._evaluate_if_due(runner)

    def on_finish(self, runner: "Runner") -> None:
        if runner.recipe.from_scratch:  # A step at which a hook stopped it may be the best, and the report needs it.
            self._evaluate(runner)

    def _evaluate_if_due(self, runner: "Runner") -> None:
        recipe = runner.recipe
        if runner.step == 0:
            is_due = recipe.evaluate_source and runner.until > 0
        else:
            is_due = runner.step % recipe.eval_every == 0 or runner.step == recipe.train_steps
        if is_due:
            self._evaluate(runner)

    def _evaluate(self, runner: "Runner") -> None:
        if not runner.eval_sets:
            return
        if runner.saved_step != runner.step:
            runner.save(wait=False)
        is_scored = runner.hosts.exchange(runner.folder.checkpoints.is_scored(runner.step))[0]
        if is_scored:
            return
        with runner.trainer.averaged_weights():
            results = {name: runner.evaluator.score(corpus) for name, corpus in runner.eval_sets.items()}
        scores = {name: summarize(scored) for name, scored in results.items()}
        for name, score in scores.items():
            self._show_examples(runner, name, results[name])
            _log.info("step %d, %s: %s", runner.step, name, describe_scores(score))
            runner.write_metrics({"split": "eval", "step": runner.step, "set": name, **score})
        runner.record_evaluation(scores)

    def _show_examples(self, runner: "Runner", name: str, results: Sequence[Scored]) -> None:
        """`results` are those of the set, less any that were skipped."""
        if not (runner.is_chief and runner.recipe.examples):
            return
        corpus = runner.eval_sets[name]
        by_id = {result.id: result for result in results}
        is_short = corpus.durations <= _MAX_EXAMPLE_SECONDS
        rows = [row for row, key in enumerate(corpus.ids()) if key in by_id and is_short[row]]
        places = np.linspace(0, len(rows), min(runner.recipe.examples, len(rows)), endpoint=False)
        shown = [rows[int(place)] for place in places]
        if not shown:
            return
        with runner.hosts.watchdog.watching("drawing examples", slow=True):
            runner.tensorboard.transcripts(runner.step, name, [by_id[corpus[row].id] for row in shown])
            for row in shown:
                key = corpus[row].id
                lattice = runner.lattice(row, corpus)
                runner.tensorboard.alignment(runner.step, lattice, with_audio=key not in self._with_audio)
                self._with_audio.add(key)
