"""The hook that saves checkpoints, and that resumes a run from its folder."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from rnnt.errors import UserError
from rnnt.metrics import keep_metrics
from rnnt.recipe import Recipe
from rnnt.runners.hooks.base import Hook
from rnnt.runners.strategy import Hosts
from rnnt.runners.train_runner import Update
from rnnt.runners.training_data import Stepper
from rnnt.runs import resume
from rnnt.runs.checkpoints import CheckpointWriter, DamagedCheckpoint
from rnnt.runs.folder import TOKENIZER_DIGEST, check_fit, tokenizer_digest
from rnnt.runs.resume import RunDefinition

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)


class Checkpointing(Hook):
    """Saves on the recipe's schedule and as training ends. Only the chief writes.

    Attributes:
        checkpoints: The run's.
        saved_step: The step of the last checkpoint that was saved or loaded, or None.
    """

    def __init__(self, run: RunDefinition, stepper: Stepper, hosts: Hosts, recipe: Recipe) -> None:
        self._run, self._stepper, self._hosts, self._recipe = run, stepper, hosts, recipe
        self.checkpoints = run.folder.checkpoints
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._known_steps: list[int] = []
        self._locked = False
        self._writer = CheckpointWriter()

    def on_update(self, runner: "Runner", update: Update) -> None:
        self._writer.poll()
        minutes = self._recipe.checkpoint_minutes
        by_clock = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        scheduled = update.applied and (by_clock or runner.step % self._recipe.checkpoint_every == 0)
        if scheduled or update.stop or runner.step == runner.until:
            self.save_once()

    def on_end(self, runner: "Runner") -> None:
        self.save_once()

    def on_error(self, runner: "Runner", error: BaseException) -> None:
        if isinstance(error, UserError):  # Bad audio is no reason to lose the updates before it.
            self.save_once()

    def save_once(self) -> None:
        """Starts to save the present step, unless it has been saved or nothing has been trained."""
        if self._stepper.trainer.step not in (0, self.saved_step):
            self.save(wait=False)

    def save(self, wait: bool = True) -> None:
        """Saves the present state. A checkpoint that already holds it stays as it is, with its scores.

        Args:
            wait: If false, a large checkpoint may be written while training goes on, from a copy of the state.
        """
        step = self._stepper.trainer.step
        if self._hosts.is_chief:
            self.wait()
            with self.writing(), self._hosts.watchdog.watching("writing a checkpoint"):
                state = self._stepper.state() | {TOKENIZER_DIGEST: tokenizer_digest(self._run.tokenizer)}
                if step != self.saved_step or not self._is_stored(step, state):
                    self._writer.start(lambda: self._write(step, state), sum(each.nbytes for each in state.values()))
                if wait:
                    self._writer.wait()
        self.saved_step, self._saved_at = step, time.monotonic()

    def wait(self) -> None:
        """Returns once every checkpoint that was started is on disk. Raises a `Failure` if one could not be written."""
        with self._hosts.watchdog.watching("writing a checkpoint"):
            self._writer.wait()

    def _write(self, step: int, state: dict[str, np.ndarray]) -> None:
        try:
            self.checkpoints.save(step, state)
        except BaseException:
            self.saved_step = None
            raise
        self.checkpoints.prune(step, self._recipe.keep_last, self._recipe.keep_best)
        self._known_steps = self.checkpoints.steps()

    def resume(self) -> None:
        """Loads the newest sound checkpoint, unless the folder is as it was last seen. Every host must call it."""
        hosts, path, trainer = self._hosts, self._run.folder.path, self._stepper.trainer
        steps, known = hosts.exchange([self.checkpoints.steps(), self._known_steps])[0]
        if steps and steps != known:
            changes = self._run.check_unchanged()
            with hosts.watchdog.watching("reading a checkpoint", slow=True):
                _, state = self.checkpoints.first_sound(steps[::-1], self.checkpoints.read)
            stored = {name: array for name, array in state.items() if name.startswith("weights/")}
            inherited = {f"weights/{name}" for name in (self._run.base or {}).get("weights", ())} - stored.keys()
            shapes = {f"weights/{name}": tuple(weight.shape) for name, weight in trainer._weights.items()}
            check_fit(path, stored, {name: shape for name, shape in shapes.items() if name not in inherited})
            self._stepper.restore(state)
            self.saved_step = trainer.step
            _log.info("Going on from step %d of %s.", trainer.step, path)
            for change in changes:
                _log.warning("Going on across a change: %s", change)
        self._known_steps = steps
        if len(set(hosts.exchange(trainer.step))) > 1:
            raise UserError(f"The workers read different checkpoints. Put {path} on storage that all share.")

    @contextlib.contextmanager
    def training(self, until: int) -> Iterator[None]:
        """Takes the folder for training to step `until`: locks it, resumes, and drops metrics that will be redone."""
        with self._lock() if self._hosts.is_chief else contextlib.nullcontext():
            self.resume()
            if self._hosts.is_chief:
                self._prepare_folder(changing=self._stepper.trainer.step < until)
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Around the chief's writes to the folder. Outside training it takes the folder for just that long."""
        if self._locked:
            yield
            return
        with self._lock():
            if self.checkpoints.steps() != self._known_steps:
                raise UserError(
                    f"Another trainer has saved to {self._run.folder.path} since this runner last did. "
                    "Build the runner anew, or call train(), to go on from its checkpoint."
                )
            self._prepare_folder(changing=False)
            yield

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        with resume.exclusive(self._run.folder.path):
            self._locked = True
            try:
                yield
            finally:
                self._locked = False
                self.wait()

    def _prepare_folder(self, changing: bool) -> None:
        folder, step = self._run.folder, self._stepper.trainer.step
        if changing or not self._known_steps:
            self._run.write(step)
        scored = step if self.checkpoints.is_scored(step) else step - 1
        keep_metrics(folder.path, lambda row: row["step"] <= (scored if row["split"] == "eval" else step))

    def _is_stored(self, step: int, state: dict[str, np.ndarray]) -> bool:
        try:
            stored = self.checkpoints.read(step)
        except DamagedCheckpoint:
            return False
        return stored.keys() == state.keys() and all(np.array_equal(stored[name], state[name]) for name in state)
