"""Profiles some updates for TensorBoard."""

import logging

import tensorflow as tf

_log = logging.getLogger(__name__)

_WARM_UP = 3


class Profiler:
    """Writes a profile of `steps` updates into `folder`, once this process has made a few."""

    def __init__(self, folder: str, steps: int) -> None:
        self._folder, self._steps = folder, steps
        self._updates = 0
        self._running = False

    def advance(self) -> None:
        self._updates += 1
        if self._steps and self._updates == _WARM_UP:
            tf.profiler.experimental.start(self._folder)
            self._running = True
        elif self._updates == _WARM_UP + self._steps:
            self.close()

    def close(self) -> None:
        if self._running:
            self._running = False
            tf.profiler.experimental.stop()
            _log.info("Wrote a profile to %s/plugins/profile.", self._folder)
