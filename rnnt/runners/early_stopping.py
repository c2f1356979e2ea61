"""A hook that ends training once evaluations no longer improve."""

import logging
import math
from typing import TYPE_CHECKING

import gin

from rnnt.errors import UserError
from rnnt.metrics import read_metrics
from rnnt.recipe import check_metric, choose_set
from rnnt.runners.hooks import Hook, Scores

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)


@gin.register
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
