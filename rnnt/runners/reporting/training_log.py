"""The hook that reports training: rows in metrics.jsonl and TensorBoard, and progress on the terminal."""

import collections
import contextlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnt.config.bindings import Config
from rnnt.errors import UserError
from rnnt.metrics import Row
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.hooks import Hook
from rnnt.runners.reporting.progress import MetricsLog, Progress
from rnnt.runners.stepper import Stepper, Timing
from rnnt.runners.train_runner import Update

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner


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
