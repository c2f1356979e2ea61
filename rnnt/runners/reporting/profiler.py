"""The hook that profiles some updates for TensorBoard."""

import contextlib
import logging
from typing import TYPE_CHECKING

import tensorflow as tf

from rnnt.runners.hooks import Hook
from rnnt.runners.train_runner import Update
from rnnt.system import files

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)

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
