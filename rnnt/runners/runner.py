"""The training loop."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rnnt.errors import Interrupted
from rnnt.runners import build
from rnnt.runners.eval_runner import Lattice
from rnnt.runners.faults import stop_signals
from rnnt.runners.hooks.base import Hook, as_hook
from rnnt.runners.hooks.checkpoint import Checkpointing
from rnnt.runners.hooks.logs import Profiler, RateJumpWarning, TrainingLog, custom_row
from rnnt.runners.hooks.stopping import DivergenceCheck
from rnnt.runners.hooks.validation import ScheduledEvaluation
from rnnt.runners.tensorboard import Examples, MetricsLog
from rnnt.runners.time_budget import Deadline
from rnnt.runs import resume
from rnnt.structs import Batch

_log = logging.getLogger(__name__)


class Runner:
    """Trains and evaluates the model of one config in one run folder. Make one with `from_gin`.

    The loop makes updates and calls hooks. Logs, checkpoints, evaluation and the profiler are hooks like a user's.

    Attributes:
        model: The `Transducer`.
        objective: The model with its losses: a layer from a `Batch` and a `Context` to a `LossOutput`.
        trainer: The `TrainRunner` that makes the updates.
        recipe: The run's `Recipe`.
        hooks: The hooks that were given in Python. The list may be changed between calls of `train`.
        until: The step to which `train` is running, or last ran.
        model_dir: The run folder.
        is_chief: Whether this is the host that writes files.
    """

    def __init__(self, parts: build.Parts, hooks: Sequence[Hook | Callable] = ()) -> None:
        run = parts.run
        self.recipe, self.model, self.objective = parts.recipe, parts.model, parts.objective
        self._config, self._hosts, self._stepper = parts.config, parts.hosts, parts.stepper
        self._validation, self._conclusion = parts.validation, parts.conclusion
        self.trainer, self.until = self._stepper.trainer, self.recipe.train_steps
        self.model_dir, self.is_chief = run.folder.path, self._hosts.is_chief
        self.hooks = list(hooks)

        metrics = MetricsLog(self.model_dir)
        examples = Examples(metrics.board, self._validation.inspector, self.recipe.examples if self.is_chief else 0)
        self._log = TrainingLog(metrics, self._stepper, self._hosts, run.config)
        self._checkpointing = Checkpointing(run, self._stepper, self._hosts, self.recipe)
        self._evaluation = ScheduledEvaluation(
            self._validation, self._checkpointing, self._hosts, examples, self._log.write
        )
        self._own_hooks = [
            self._log,
            DivergenceCheck(self._stepper, self._checkpointing, self.recipe.max_skips),
            self._checkpointing,
            self._evaluation,
            RateJumpWarning(),
            Profiler(self.recipe.profile_steps),
            Deadline(parts.training_seconds),
        ]
        self._user_hooks = self._gather_hooks()
        self._stop_requested = self._save_requested = False

    @classmethod
    def from_gin(
        cls,
        gin_files: Sequence[str] | str = (),
        overrides: Sequence[str] = (),
        model_dir: str | os.PathLike[str] | None = None,
        devices: str = "auto",
        *,
        search_path: Sequence[str] = (),
        audio_root: str | None = None,
        skip_bad: bool = False,
        hooks: Sequence[Hook | Callable] = (),
        train_data: Any = None,
        eval_data: Any = None,
        allow_changes: bool = False,
    ) -> "Runner":
        """Builds what the config describes, and loads the folder's last checkpoint if it has one. Writes nothing.

        Hooks and data that are given here do not enter the run's stored config. Give them again to resume.

        Args:
            gin_files: Paths, or names of shipped configs. With none, the run folder's own config is used.
            overrides: Bindings such as "LEARNING_RATE=2e-3".
            model_dir: By default `runs/` and the name of the last gin file.
            devices: As `--devices`: "auto", "cpu", "cpu:2", "gpu:0,1", "tpu:NAME" or "slurm".
            search_path: More folders in which configs are looked for.
            audio_root: Where the audio is, if the corpus's paths miss it.
            skip_bad: Leaves out and counts bad rows, rather than raising.
            hooks: Called after those of `Recipe.hooks`.
            train_data: In the place of TRAIN_DATA: whatever `load_corpus` takes, such as a sequence of mappings.
            eval_data: In the place of EVAL_DATA: the same, or a dict of such sets by name.
            allow_changes: Goes on with the folder's run though its rate, batch, data or frozen parts have changed.

        Raises:
            UserError: If the config or a corpus is faulty, or the folder holds a run with other settings.
        """
        given = {name: x for name, x in {"train_data": train_data, "eval_data": eval_data}.items() if x is not None}
        config, folder = resume.locate(gin_files, overrides, model_dir, search_path)
        parts = build.assemble(config, folder, devices, audio_root, skip_bad, given, allow_changes)
        runner = cls(parts, hooks)
        runner._checkpointing.resume()
        return runner

    @property
    def step(self) -> int:
        """The number of updates attempted so far."""
        return self.trainer.step

    def train(self, until: int | None = None) -> None:
        """Trains, and saves at the end. It makes no update if the run has got that far.

        A run from scratch that reaches TRAIN_STEPS, or that a hook stops, then tunes its n-gram and stores its scores.

        Args:
            until: The step to train to; by default TRAIN_STEPS.

        Raises:
            Interrupted: After SIGTERM, SIGUSR1 or Ctrl-C, once the update is finished and saved.
            Diverged: After too many updates in a row that were not finite.
            UserError: If another trainer is at work in the folder, or audio cannot be read. Updates so far are saved.
        """
        self.until = self.recipe.train_steps if until is None else until
        self._user_hooks, self._stop_requested = self._gather_hooks(), False
        with self._config.active(), self._checkpointing.training(self.until), stop_signals() as signals:
            if self.step >= self.until:
                _log.info("%s is at step %d; there is nothing to train.", self.model_dir, self.step)
            try:
                cause = self._loop(signals)
            except BaseException as error:
                self._call_hooks("on_error", error)
                raise
        if cause:
            raise Interrupted(f"{cause} stopped training at step {self.step}, which is saved. Run again to go on.")

    def _loop(self, signals: list[str]) -> str | None:
        """Returns the name of the signal that cut training short, if one did."""
        cause = None
        self._call_hooks("on_start")
        with self._stepper.updates(self.until, stop=signals) as updates:
            while not (stopped := self._agree_to_stop()) and not cause and self.step < self.until:
                update = next(updates)
                if update.stop and self.step < self.until:
                    cause = signals.pop(0) if signals else "A signal to another worker"
                self._call_hooks("on_update", update)
        has_ended = not cause and self.step > 0 and (stopped or self.step >= self.recipe.train_steps)
        concludes = has_ended and self._conclusion.is_wanted
        if concludes:
            self._evaluation.evaluate(self)
        self._call_hooks("on_end")
        self._agree_to_stop()
        if concludes:
            self._conclusion.write()
        return cause

    def stop(self) -> None:
        """Asks `train` to save and return before the next update. A call on any one host stops all, at one step."""
        self._stop_requested = True

    def save(self) -> None:
        """Saves a checkpoint of the present step. A hook that changes weights calls it to have the change stored.

        On a host other than the chief it asks the chief to save before the next update.

        Raises:
            UserError: Outside `train`, if another trainer is at work in the folder or has saved to it meanwhile.
        """
        self._save_requested = not self.is_chief
        self._checkpointing.save()

    def log(self, values: Mapping[str, Any]) -> None:
        """Writes a row with the split "custom" and the present step to `metrics.jsonl`, and to TensorBoard.

        With several hosts, only the chief's values are written.

        Args:
            values: By name, a number, a scalar tensor or a text. Numbers become the curves `custom/NAME`.

        Raises:
            UserError: If a value is none of those, or a name is "step" or "split".
        """
        row = custom_row(self.step, values)
        if self.is_chief:
            with self._checkpointing.writing():
                self._log.write(row)

    def evaluate(self, data: Any = None) -> dict[str, Any]:
        """Scores the present weights, or their moving average if the run keeps one. Every host must call it.

        Args:
            data: Whatever `load_corpus` takes, or a dict of such sets by name. By default the sets of EVAL_DATA.

        Returns:
            The mean `loss`, `wer` and `cer` as fractions, and the numbers of `utterances` and `words`. Every set is
            scored: `scores[name]["wer"]` is that of a named set, and `scores["wer"]` that of the first. The result
            lists its sets if `data` is a dict, and otherwise the first set's scores.

        Raises:
            UserError: If a corpus is faulty, or `data` is not given and the run has no EVAL_DATA.
        """
        with self._config.active(), self.trainer.averaged_weights():
            return self._validation.evaluate(data)

    def lattice(self, index: int = 0, data: Any = None) -> Lattice:
        """Aligns one utterance with its transcript, for plotting. It uses the same weights as `evaluate`.

        Args:
            index: The utterance's position in the corpus.
            data: As for `evaluate`. Of several sets, the first is used.

        Returns:
            The [T, U+1] probability that an alignment passes through each frame and label, with the labels.

        Raises:
            UserError: If `data` is not given and the run has no EVAL_DATA.
        """
        corpus = next(iter(self._validation.corpora(data).values()))
        with self._config.active(), self.trainer.averaged_weights():
            return self._validation.inspector.lattice(corpus[index])

    def next_batch(self) -> Batch:
        """Returns the whole next update as one batch, to pass through `objective` by hand. The run does not move on."""
        return self._stepper.next_batch()

    def _gather_hooks(self) -> list[Hook]:
        return [as_hook(hook) for hook in (*self.recipe.hooks, *self.hooks)]

    def _call_hooks(self, method: str, *arguments: Any) -> None:
        """A user's hook starts before it can be told of an evaluation, and ends before the last checkpoint."""
        own, users = self._own_hooks, self._user_hooks
        for hook in (*users, *own) if method in ("on_start", "on_end") else (*own, *users):
            getattr(hook, method)(self, *arguments)

    def _agree_to_stop(self) -> bool:
        """Shares what hooks asked for on any host: saves if one asked to, and says whether one asked to stop."""
        stop, save = self._hosts.any([self._stop_requested, self._save_requested])
        self._save_requested = False
        if save:
            self._checkpointing.save()
        return stop
