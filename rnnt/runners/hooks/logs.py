"""The hooks that report on training: metrics and progress, a jump in the learning rate, and the profiler."""

import collections
import contextlib
import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from rnnt.config.config import Config
from rnnt.errors import UserError
from rnnt.metrics import Row, read_metrics
from rnnt.runners.hooks.base import Hook
from rnnt.runners.strategy import Hosts
from rnnt.runners.tensorboard import MetricsLog, Progress
from rnnt.runners.train_runner import Update
from rnnt.runners.training_data import Stepper, Timing
from rnnt.system import files

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)


class TrainingLog(Hook):
    """Writes the means of the updates every `Recipe.log_every` steps, and at the last. Only the chief writes."""

    def __init__(self, metrics: MetricsLog, stepper: Stepper, hosts: Hosts, config: Config) -> None:
        self._metrics, self._stepper, self._hosts, self._config = metrics, stepper, hosts, config
        self._interval, self._terminal = _Interval(), contextlib.ExitStack()

    def write(self, row: Row) -> None:
        if self._hosts.is_chief:
            with self._hosts.watchdog.watching("writing metrics"):
                self._metrics.write(row)

    def on_start(self, runner: "Runner") -> None:
        shown = runner.is_chief and runner.step < runner.until
        self._interval, self._progress = _Interval(), Progress(runner.step, runner.until, shown)
        self._traces = runner.trainer.traces
        self._terminal.enter_context(self._progress.showing())
        if shown:
            self._metrics.board.config(runner.step, self._config.text(), self._config.values())

    def on_update(self, runner: "Runner", update: Update) -> None:
        self._interval.add(update, self._stepper.timing)
        self._progress.advance(traced=runner.trainer.traces > self._traces)
        self._traces = runner.trainer.traces
        if update.stop or runner.step == runner.until or runner.step % runner.recipe.log_every == 0:
            self._report(runner)

    def on_end(self, runner: "Runner") -> None:
        self._report(runner)
        self._terminal.close()

    def on_error(self, runner: "Runner", error: BaseException) -> None:
        self._terminal.close()

    def _report(self, runner: "Runner") -> None:
        interval, self._interval = self._interval, _Interval()
        if interval.last is None:
            return
        row = {"split": "train", "step": runner.step, "epoch": self._stepper.position.epoch, **interval.means()}
        row |= {"learning_rate": interval.last.learning_rate, "loss_scale": interval.last.loss_scale}
        row |= {"skipped": runner.step - runner.trainer.applied, "traces": runner.trainer.traces}
        self._progress.report(row)
        self.write(row)


def custom_row(step: int, values: Mapping[str, Any]) -> Row:
    """The row for `Runner.log`, with tensors and NumPy's scalars as Python's."""
    row: Row = {"split": "custom", "step": step}
    for name, value in values.items():
        if name in row:
            raise UserError(f"runner.log cannot take the name {name!r}, which every row has. Choose another.")
        array = np.asarray(value)
        if array.size != 1 or not isinstance(plain := array.item(), str | int | float):
            raise UserError(f"runner.log takes one number or text for each name, but {name!r} is {value!r}.")
        row[name] = plain
    return row


class _Interval:
    """Sums over the updates between two rows."""

    def __init__(self) -> None:
        self.last: Update | None = None
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._seconds = np.zeros(len(Timing._fields))
        self._weight = self._norms = 0.0
        self._applied = 0

    def add(self, update: Update, timing: Timing) -> None:
        self.last = update
        self._seconds += timing
        for name, value in {"loss": update.loss, **update.terms}.items():
            self._sums[name] += value * update.weight if update.applied else 0.0
        if update.applied:
            self._weight += update.weight
            self._norms += update.grad_norm
            self._applied += 1

    def means(self) -> Row:
        """Of the applied updates; NaN if there was none."""
        seconds = Timing(*self._seconds.tolist())
        return {
            **{name: total / (self._weight or math.nan) for name, total in self._sums.items()},
            "grad_norm": self._norms / (self._applied or math.nan),
            "audio_per_second": seconds.audio / seconds.total,
            "data_wait": seconds.waiting / seconds.total,
        }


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


_WARM_UP = 3


class Profiler(Hook):
    """Writes a profile of `steps` updates into the run folder, once this process has made a few."""

    def __init__(self, steps: int) -> None:
        self._steps, self._updates, self._running = steps, 0, False
        self._staging = contextlib.ExitStack()

    def on_update(self, runner: "Runner", update: Update) -> None:
        self._updates += 1
        if self._steps and self._updates == _WARM_UP and runner.is_chief:
            tf.profiler.experimental.start(self._staging.enter_context(files.staging(runner.model_dir)))
            self._running = True
        elif self._updates == _WARM_UP + self._steps:
            self.on_end(runner)

    def on_end(self, runner: "Runner") -> None:
        if self._running:
            self._running = False
            with self._staging:
                tf.profiler.experimental.stop()
            _log.info(
                "Wrote a profile to %s/plugins/profile. TensorBoard shows it once the `xprof` plug-in is installed.",
                runner.model_dir,
            )

    def on_error(self, runner: "Runner", error: BaseException) -> None:
        self.on_end(runner)
