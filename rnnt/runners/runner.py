"""The training loop, with its checkpoints, evaluations and logs."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rnnt.data.plan import Draws, Position
from rnnt.errors import Diverged, Interrupted, UserError
from rnnt.metrics import keep_metrics
from rnnt.module import named_weights
from rnnt.runners.evaluation.inspection import Inspector, Lattice
from rnnt.runners.experiment import Experiment
from rnnt.runners.faults.memory import naming_the_batch
from rnnt.runners.faults.signals import stop_signals
from rnnt.runners.reporting.examples import Examples
from rnnt.runners.reporting.profiler import Profiler
from rnnt.runners.reporting.progress import Interval, MetricsLog, Progress, describe_scores
from rnnt.runners.train_runner import Update
from rnnt.runners.training_data import Loaded
from rnnt.runs import lock, resuming
from rnnt.runs.folder import check_fit
from rnnt.scoring.error_rates import summarize
from rnnt.structs import Batch

_log = logging.getLogger(__name__)

LESS_MEMORY = "Raise ACCUMULATION_STEPS, which keeps the result, or lower BatchPlan.max_seconds."


class Runner:
    """Trains and evaluates the model of one config in one run folder. Make one with `from_gin`.

    Attributes:
        model: The `Transducer`.
        objective: The model with its losses: a layer from a `Batch` and a `Context` to a `LossOutput`.
        model_dir: The run folder.
        is_chief: Whether this is the host that writes files.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.model, self.model_dir = experiment.model, experiment.folder.path
        self.objective, self.is_chief = experiment.objective, experiment.hosts.is_chief
        self._experiment = experiment
        self._recipe, self._trainer, self._hosts = experiment.recipe, experiment.trainer, experiment.hosts
        self._checkpoints, self._watchdog = experiment.folder.checkpoints, experiment.watchdog
        self._metrics = MetricsLog(self.model_dir)
        self._inspector = Inspector(experiment.model_recipe, self.model)
        self._examples = Examples(self._metrics.board, self._inspector, self._recipe.examples if self.is_chief else 0)
        self._profiler = Profiler(self.model_dir, self._recipe.profile_steps if self.is_chief else 0)
        self._position = Position()
        self._skipped_in_a_row = 0
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._known_checkpoints: list[int] = []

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
    ) -> "Runner":
        """Builds what the config describes, and loads the folder's last checkpoint if it has one. Writes nothing.

        Args:
            gin_files: Paths, or names of shipped configs. With none, the run folder's own config is used.
            overrides: Bindings such as "LEARNING_RATE=2e-3".
            model_dir: By default `runs/` and the name of the last gin file.
        """
        config, folder = resuming.locate(gin_files, overrides, model_dir, search_path)
        runner = cls(Experiment(config, folder, devices, audio_root, skip_bad))
        runner._catch_up()
        return runner

    @property
    def step(self) -> int:
        """Updates attempted so far."""
        return self._trainer.step

    def train(self, until: int | None = None) -> None:
        """Trains to step `until`, by default TRAIN_STEPS, and saves. It does nothing if the run has got that far.

        Raises:
            Interrupted: After SIGTERM, SIGUSR1 or Ctrl-C, once the update is finished and saved.
            Diverged: After too many updates in a row that were not finite.
        """
        until = self._recipe.train_steps if until is None else until
        with self._experiment.config.active(), self._owning_the_folder(until), stop_signals() as signals:
            self._evaluate_if_due()  # The last process may have ended between a checkpoint and its evaluation.
            if self.step >= until:
                _log.info("%s is at step %d; there is nothing to train.", self.model_dir, self.step)
                return
            try:
                self._loop(until, signals)
            except UserError:
                self._save()  # Bad audio is no reason to lose the updates before it.
                raise
            finally:
                self._profiler.close()

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The loss, WER and CER of the present weights (their average, if kept) on `data`, or the first EVAL_DATA."""
        with self._experiment.config.active(), self._trainer.averaged_weights():
            return summarize(self._experiment.evaluator.score(self._experiment.eval_corpus(data)))

    def lattice(self, index: int = 0, data: Any = None) -> Lattice:
        """How the weights that `evaluate` uses align utterance `index` of the same data."""
        with self._experiment.config.active(), self._trainer.averaged_weights():
            return self._inspector.lattice(self._experiment.eval_corpus(data)[index])

    def next_batch(self) -> Batch:
        """The whole next update as one batch, to pass through `objective` by hand. The run does not move on."""
        data = self._experiment.data
        (batch,) = data.loader.batches(data.epoch(self._position.epoch)[self._position.offset])
        return tf.nest.map_structure(tf.constant, batch)

    def _loop(self, until: int, signals: list[str]) -> None:
        progress, interval = Progress(self.step, until, self.is_chief), Interval()
        with progress.showing(), self._experiment.data.updates(self._position, until - self.step) as stream:
            while self.step < until:
                began = time.monotonic()
                with self._watchdog.watching("waiting for data"):
                    loaded = next(stream)
                waited = time.monotonic() - began
                update = self._update(loaded, signals)
                interval.add(
                    update, self._experiment.data.loader.seconds(loaded.draws).sum(), time.monotonic() - began, waited
                )
                progress.advance()
                last = update.stop or self.step == until
                if last or self.step % self._recipe.log_every == 0:
                    self._report(update, interval, progress)
                    interval = Interval()
                self._check_divergence(update, loaded.draws)
                if last or self._checkpoint_due():
                    self._save()
                if update.stop and self.step < until:
                    cause = signals[0] if signals else "A signal to another worker"
                    raise Interrupted(
                        f"{cause} stopped training at step {self.step}, which is saved. Run again to go on."
                    )
                self._evaluate_if_due()
                self._profiler.advance()
                for hook in self._recipe.hooks:
                    hook(self, update)

    def _update(self, loaded: Loaded, signals: list[str]) -> Update:
        trainer, loader = self._trainer, self._experiment.data.loader
        compiling = not trainer.traces or bool(loader.shapes)
        with naming_the_batch(loaded.batches, loader.sample_rate, LESS_MEMORY):
            with self._watchdog.watching("computing", compiling):
                trainer.accumulate(loaded.batches)
            with self._hosts.together(compiling):
                update = trainer.finish(stop=bool(signals))
        self._position = loaded.following
        return update

    def _report(self, update: Update, interval: Interval, progress: Progress) -> None:
        row = {"split": "train", "step": self.step, "epoch": self._position.epoch, **interval.means()}
        row |= {"learning_rate": update.learning_rate, "loss_scale": update.loss_scale}
        row |= {"skipped": self.step - self._trainer.applied, "traces": self._trainer.traces}
        progress.report(row)
        self._write(row)

    def _write(self, row: dict[str, Any]) -> None:
        if self.is_chief:
            with self._watchdog.watching("writing metrics"):
                self._metrics.write(row)

    def _check_divergence(self, update: Update, draws: Draws) -> None:
        self._skipped_in_a_row = 0 if update.applied else self._skipped_in_a_row + 1
        scale = self._trainer.loss_scale
        if update.applied or (scale and math.isfinite(update.loss) and update.loss_scale > scale.minimum):
            return
        corpus = self._experiment.data.corpus
        named = [f"{corpus[index].id} ({corpus[index].origin})" for index in draws.indices]
        listing = ", ".join(named[:20]) + f" and {len(named) - 20} more" * (len(named) > 20)
        if self._skipped_in_a_row < self._recipe.max_skips:
            _log.warning("Skipped update %d, which was not finite. It held %s.", self.step, listing)
            return
        kept = f"The checkpoint of step {self._saved_step} stays." if self._saved_step else "Nothing was saved yet."
        raise Diverged(
            f"{self._skipped_in_a_row} updates in a row were not finite, up to step {self.step}. The last held "
            f"{listing}. {kept} Check the corpus with `rnnt prepare`, or train with a lower LEARNING_RATE or "
            "PRECISION=float32."
        )

    def _checkpoint_due(self) -> bool:
        minutes = self._recipe.checkpoint_minutes
        by_clock = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        by_step = self.step % self._recipe.checkpoint_every == 0
        return self._evaluation_due() or ((by_clock or by_step) and not self._skipped_in_a_row)

    def _evaluation_due(self) -> bool:
        on_time = self.step % self._recipe.eval_every == 0 or self.step == self._recipe.train_steps
        return on_time and self.step > 0 and bool(self._experiment.eval_sets)

    def _save(self) -> None:
        if self.is_chief and self.step != self._saved_step:
            with self._watchdog.watching("writing a checkpoint"):
                self._checkpoints.save(
                    self.step, self._trainer.state() | {"counters/position": np.array(self._position)}
                )
                self._checkpoints.prune(self.step, self._recipe.keep_last, self._recipe.keep_best)
                self._known_checkpoints = self._checkpoints.steps()
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def _evaluate_if_due(self) -> None:
        """Scores the checkpoint that was just saved, unless that has been done."""
        if not self._evaluation_due() or self._hosts.exchange("wer" in self._checkpoints.marker(self.step))[0]:
            return
        sets = self._experiment.eval_sets
        with self._trainer.averaged_weights():
            results = {name: self._experiment.evaluator.score(corpus) for name, corpus in sets.items()}
            with self._watchdog.watching("drawing examples", slow=True):
                for name, corpus in sets.items():
                    self._examples.show(self.step, name, corpus, results[name])
        scores = {name: summarize(scored) for name, scored in results.items()}
        for name, score in scores.items():
            _log.info("step %d, %s: %s", self.step, name, describe_scores(score))
            self._write({"split": "eval", "step": self.step, "set": name, **score})
        if self.is_chief:
            first = next(iter(sets))
            self._checkpoints.annotate(self.step, scores[first] | {"data": sets[first].fingerprint()})

    @contextlib.contextmanager
    def _owning_the_folder(self, until: int) -> Iterator[None]:
        experiment = self._experiment
        with lock.exclusive(self.model_dir) if self.is_chief else contextlib.nullcontext():
            self._catch_up()
            if self.is_chief:
                scored = self.step if "wer" in self._checkpoints.marker(self.step) else self.step - 1
                if self.step < until:
                    experiment.record_start()
                    self._metrics.board.config(self.step, experiment.config.text(), experiment.config.values())
                keep_metrics(self.model_dir, lambda r: r["step"] <= (self.step if r["split"] == "train" else scored))
            yield

    def _catch_up(self) -> None:
        """Loads the newest sound checkpoint, unless the folder is as this runner last saw it."""
        experiment = self._experiment
        steps, known = self._hosts.exchange([self._checkpoints.steps(), self._known_checkpoints])[0]
        if steps and steps != known:
            folder = experiment.folder
            resuming.check_unchanged(folder, folder.training_config(), experiment.config, experiment.fingerprint)
            with self._watchdog.watching("reading a checkpoint", slow=True):
                _, state = self._checkpoints.first_sound(steps[::-1], self._checkpoints.read)
            stored = {name: array for name, array in state.items() if name.startswith("weights/")}
            weights = named_weights(experiment.objective)
            check_fit(self.model_dir, stored, {f"weights/{name}": tuple(w.shape) for name, w in weights.items()})
            self._trainer.restore(state)
            self._position, self._saved_step = Position(*state["counters/position"].tolist()), self.step
            _log.info("Going on from step %d of %s.", self.step, self.model_dir)
        self._known_checkpoints = steps
        if len(set(self._hosts.exchange(self.step))) > 1:
            raise UserError(f"The workers read different checkpoints. Put {self.model_dir} on storage that all share.")
