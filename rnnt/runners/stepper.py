"""Feeds the planned batches to a `TrainRunner`, and keeps the run's place in the corpus."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.data.plan import Draws, Position
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.faults.memory import naming_the_batch
from rnnt.runners.train_runner import TrainRunner, Update
from rnnt.runners.training_data import TrainingData
from rnnt.structs import Batch
from rnnt.system import environment

_LESS_MEMORY = "Raise ACCUMULATION_STEPS, which keeps the result, or lower BatchPlan.max_seconds with --allow_changes."


class Timing(NamedTuple):
    """The seconds of audio in an update, the seconds that it took, and those of them spent waiting for data."""

    audio: float
    total: float
    waiting: float


class Stepper:
    """Makes the run's updates, one after the other.

    Attributes:
        trainer: Computes each update.
        data: Plans and loads them.
        draws: The utterances of the last update, over all hosts.
        timing: Of the last update.
        shapes: Of the padded audio and labels of the last update.
    """

    def __init__(self, trainer: TrainRunner, data: TrainingData, hosts: Hosts) -> None:
        environment.keep_freed_memory()
        self.trainer, self.data, self._hosts = trainer, data, hosts
        self.draws, self.timing = Draws.plain(np.zeros(0, int)), Timing(0.0, 0.0, 0.0)
        self.shapes: tuple = ()
        # Both the step's place and the next step's are held, so that no interrupt can part the place from the step.
        self._positions = {0: Position()}

    @property
    def position(self) -> Position:
        """The epoch and offset of the next update. Updates that others made with the trainer do not move it."""
        return self._positions.get(self.trainer.step, self._positions[max(self._positions)])

    @contextlib.contextmanager
    def updates(self, until: int, stop: Any) -> Iterator[Iterator[Update]]:
        """Yields an iterator that makes an update each time it is advanced, while later batches load on threads.

        Args:
            until: The step after the last update.
            stop: Whether it is true at the end of an update is this host's vote to stop.
        """

        def made(loaded: Iterator) -> Iterator[Update]:
            while True:
                began = time.monotonic()
                with self._hosts.watchdog.watching("waiting for data"):
                    self.draws, batches, next_position = next(loaded)
                waiting, step = time.monotonic() - began, self.trainer.step
                self._positions = {step: self.position, step + 1: next_position}
                update = self.update(batches, stop)
                self.timing = Timing(self.data.loader.seconds(self.draws).sum(), time.monotonic() - began, waiting)
                self.shapes = tuple((each.audio.values.shape, each.labels.values.shape) for each in batches)
                yield update

        self.trainer.discard()  # Ctrl-C may have ended the last call in the middle of an update.
        with self.data.updates(self.position, max(until - self.trainer.step, 0)) as loaded:
            yield made(loaded)

    def update(self, batches: Sequence[Batch], stop: Any = False) -> Update:
        """Makes one update from this host's batches, under the watchdog."""
        compiling = not self.trainer.traces or bool(self.data.loader.shapes)
        with naming_the_batch(batches, self.data.loader.sample_rate, _LESS_MEMORY), self._hosts.together(compiling):
            return self.trainer.update(batches, stop)

    def next_batch(self) -> Batch:
        """Returns the whole next update as one batch of tensors."""
        (batch,) = self.data.loader.batches(next(self.data.planned(self.position))[0])
        return tf.nest.map_structure(tf.constant, batch)

    def state(self) -> dict[str, np.ndarray]:
        """Returns what a checkpoint holds: the trainer's state, and the place in the corpus."""
        return self.trainer.state() | {"counters/position": np.array(self.position)}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self.trainer.restore(state)
        if not self.trainer._keys_by_layer:  # A run of release 0.1.0 keeps its dropout masks, which padding would move.
            self.data.loader.rounding = None
        self._positions = {self.trainer.step: Position(*state["counters/position"].tolist())}
