"""The hook that announces a learning rate that is about to jump."""

import logging
from typing import TYPE_CHECKING

from rnnt.metrics import read_metrics
from rnnt.runners.hooks import Hook

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)

_NOTABLE = 1.5


class RateJumpWarning(Hook):
    """Compares the last logged rate with what the schedule now gives for that update. More TRAIN_STEPS raise it."""

    def on_start(self, runner: "Runner") -> None:
        if not (runner.is_chief and 0 < runner.step < runner.until):
            return
        rows = [row for row in read_metrics(runner.model_dir) if row["split"] == "train" and row["learning_rate"]]
        if not rows:
            return
        before, now = rows[-1]["learning_rate"], float(runner.recipe.optimizer.learning_rate(rows[-1]["step"] - 1))
        if now < _NOTABLE * before:
            return
        peak = runner._config.value("LEARNING_RATE")
        advice = ""
        if isinstance(peak, int | float):
            flags = f"--gin.LEARNING_RATE={peak * before / now:.3g} --allow_changes"
            advice = f" To go on from the old rate, stop now and add {flags}."
        _log.warning(
            "The learning rate is about to jump %.3g times, from %.3g to %.3g, so the error may rise for a while.%s",
            now / before, before, now, advice,
        )  # fmt: skip
