"""The hooks that end training before its last step."""

import logging
import math
from typing import TYPE_CHECKING

import gin

from rnnt.config.validation import checked
from rnnt.errors import Diverged, UserError
from rnnt.metrics import read_metrics
from rnnt.recipe import check_metric, choose_set
from rnnt.runners.hooks.base import Hook, Scores
from rnnt.runners.hooks.checkpoint import Checkpointing
from rnnt.runners.train_runner import Update
from rnnt.runners.training_data import Stepper

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)


@gin.register
@checked
class EarlyStopping(Hook):
    """Stops training after `patience` evaluations in a row without a new lowest score.

    It counts the evaluations in the run's `metrics.jsonl` too. So a resumed run stops where an unbroken one would, and
    a run that has stopped stays so until `patience` is raised.

    Args:
        patience: The number of evaluations without improvement after which it stops.
        metric: "wer", "cer" or "loss". By default `Recipe.best_metric`.
        eval_set: The name of one of the evaluation sets. By default the one that picks the best checkpoint.
        min_delta: An improvement must be larger than this. WER and CER are fractions.

    Raises:
        UserError: If a setting is out of range; or, as training starts, if the run lacks that evaluation set.
    """

    def __init__(
        self, patience: int = 5, metric: str | None = None, eval_set: str | None = None, min_delta: float = 0.0
    ) -> None:
        if patience < 1 or min_delta < 0:
            raise UserError("EarlyStopping.patience must be at least 1, and EarlyStopping.min_delta at least 0.")
        if metric is not None:
            check_metric("EarlyStopping.metric", metric)
        self.patience, self.metric, self.eval_set, self.min_delta = patience, metric, eval_set, min_delta

    def on_start(self, runner: "Runner") -> None:
        recipe = runner.recipe
        self._set = choose_set("EarlyStopping.eval_set", self.eval_set or recipe.best_set, recipe.eval_data)
        self._metric = self.metric or recipe.best_metric
        self._lowest, self._stale = math.inf, 0
        for row in read_metrics(runner.model_dir) if runner.is_chief else ():
            if row["split"] == "eval" and row["set"] == self._set:
                self._count(row[self._metric])
        self._stop_if_stale(runner)

    def on_evaluation(self, runner: "Runner", scores: Scores) -> None:
        self._count(scores[self._set][self._metric])
        self._stop_if_stale(runner)

    def _count(self, score: float | None) -> None:
        if score is not None and score < self._lowest - self.min_delta:
            self._lowest, self._stale = score, 0
        else:
            self._stale += 1

    def _stop_if_stale(self, runner: "Runner") -> None:
        if runner.is_chief and self._stale >= self.patience:  # Only the chief has read the run's history.
            _log.info(
                "Stopping early at step %d: in %d evaluations the %s of %s has not improved on %.4g.",
                runner.step, self._stale, self._metric, self._set, self._lowest,
            )  # fmt: skip
            runner.stop()


_LISTED = 20


class DivergenceCheck(Hook):
    """Names the utterances of an update that was not finite, and raises `Diverged` after `max_skips` in a row.

    An overflow that a lower loss scale may still cure is no fault, and is passed over.
    """

    def __init__(self, stepper: Stepper, checkpointing: Checkpointing, max_skips: int) -> None:
        self._stepper, self._checkpointing, self._max_skips = stepper, checkpointing, max_skips
        self._skips = 0

    def on_update(self, runner: "Runner", update: Update) -> None:
        self._skips = 0 if update.applied else self._skips + 1
        scale = runner.trainer.loss_scale
        if update.applied or (scale and math.isfinite(update.loss) and update.loss_scale > scale.minimum):
            return
        corpus, indices = self._stepper.data.corpus, self._stepper.draws.indices
        listing = ", ".join(f"{corpus[index].id} ({corpus[index].origin})" for index in indices[:_LISTED])
        listing += f" and {len(indices) - _LISTED} more" * (len(indices) > _LISTED)
        if self._skips < self._max_skips:
            _log.warning("Skipped update %d, which was not finite. It held %s.", runner.step, listing)
            return
        saved = self._checkpointing.saved_step
        kept = "Nothing was saved yet." if saved is None else f"The checkpoint of step {saved} stays."
        raise Diverged(
            f"{self._skips} updates in a row were not finite, up to step {runner.step}. The last held "
            f"{listing}. {kept} Check the corpus with `rnnt prepare`, or go on with --gin.PRECISION=float32, "
            "or with a lower LEARNING_RATE and --allow_changes."
        )
