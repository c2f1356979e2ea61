"""Everything that a config describes, built in the strategy's scope. Building writes no file."""

import json
import logging
import math
from typing import Any

import numpy as np
import tensorflow as tf

from rnnt.config.bindings import Config
from rnnt.config.registry import build
from rnnt.data.corpus import Corpus
from rnnt.data.plan import Draws
from rnnt.data.reports.audit import audit_training_data
from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from rnnt.recipe import ModelRecipe, Recipe, has_unbuilt_layers, named_sets
from rnnt.runners.distribute.devices import describe, make_strategy, spans_hosts
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.evaluation.evaluator import Evaluator
from rnnt.runners.faults.watchdog import Watchdog
from rnnt.runners.loss_scale import LossScale
from rnnt.runners.train_runner import TrainRunner
from rnnt.runners.training_data import TrainingData
from rnnt.runners.warm_start import WarmStart
from rnnt.runs import resuming
from rnnt.runs.folder import RunFolder
from rnnt.structs import Batch, Context
from rnnt.system import files

_log = logging.getLogger(__name__)


class Experiment:
    """The devices, data, model and step runners of one config, with initial weights."""

    def __init__(self, config: Config, folder: RunFolder, devices: str, audio_root: str | None, skip_bad: bool) -> None:
        self.config, self.folder = config, folder
        self._audio_root, self._skip_bad = audio_root, skip_bad
        resuming.check_claimable(folder)
        saved = folder.training_config() if folder.checkpoints.steps() else None
        self._warm_start = WarmStart(config) if not saved and config.value("FineTuning.source") else None
        self.fine_tuning_report: dict[str, Any] = {}
        with config.active():
            self.recipe: Recipe = build(Recipe)
            self.model_recipe: ModelRecipe = build(ModelRecipe)
            if (self.recipe.jit_compile or devices.startswith("tpu")) and not self.model_recipe.static_shapes:
                raise UserError(
                    "XLA and TPUs compile again for each batch shape. Bound their number with "
                    "--gin.ModelRecipe.static_shapes='@StaticShapes()'."
                )
            self.watchdog = Watchdog(self.recipe.stall_seconds, self.recipe.startup_seconds)
            self._join(devices)
            with self.watchdog.watching("waiting for data", slow=True):
                corpus = self._read_corpora(saved)
            with self.hosts.together(slow=True):
                self._build(corpus, fresh=not saved)
            self.operative_config = config.refuse_unused()

    def load_corpus(self, source: Any) -> Corpus:
        return load_corpus(source, audio_root=self._audio_root, skip_bad=self._skip_bad)

    def eval_corpus(self, data: Any) -> Corpus:
        """`data`, or its first named set, or without it the first EVAL_DATA."""
        corpora = self.eval_sets.values() if data is None else map(self.load_corpus, named_sets(data).values())
        for corpus in corpora:
            return corpus
        raise UserError("There is nothing to evaluate on. Set EVAL_DATA, or pass a corpus.")

    def _load_setting(self, macro: str, source: Any) -> Corpus:
        """Says which macro names a faulty corpus: it may be one that the user left as the recipe has it."""
        try:
            return self.load_corpus(source)
        except UserError as error:
            raise UserError(f"{macro}: {error}") from error

    def _join(self, devices: str) -> None:
        alone = self.watchdog.watching("starting the devices", slow=True)
        with self.watchdog.watching_without_python("waiting for every peer to join") if spans_hosts(devices) else alone:
            strategy = make_strategy(devices, self.recipe.all_reduce)
        self.hosts = Hosts(strategy, self.watchdog)
        _log.info("Devices: %s, %s.", describe(strategy), self.model_recipe.precision)

    def _read_corpora(self, saved: Config | None) -> Corpus:
        normalizer, tokenizer = self.model_recipe.normalizer, self.model_recipe.tokenizer
        corpus, notes = self.recipe.batch_plan.usable(self._load_setting("TRAIN_DATA", self.recipe.train_data))
        sets = named_sets(self.recipe.eval_data)
        self.eval_sets = {name: self._load_setting("EVAL_DATA", data) for name, data in sets.items()}
        self.fingerprint = corpus.fingerprint()
        if saved:
            resuming.check_unchanged(self.folder, saved, self.config, self.fingerprint)
            resuming.log_changes(saved, self.config)
            tokenizer.load(self.folder.tokenizer)
        elif self._warm_start and not self.recipe.fine_tuning.new_vocabulary:
            self._warm_start.load_tokenizer(tokenizer)
        else:
            tokenizer.train(map(normalizer, corpus.texts()))
        for note in notes + audit_training_data(corpus, self.eval_sets, normalizer, tokenizer):
            _log.warning("%s", note)
        views = self.hosts.exchange([self.fingerprint, tokenizer.pieces, bool(saved)])
        if any(view != views[0] for view in views):
            raise UserError("The workers see different corpora or run folders. Put both where every host reads them.")
        return corpus

    def _build(self, corpus: Corpus, fresh: bool) -> None:
        recipe, model_recipe, strategy = self.recipe, self.model_recipe, self.hosts.strategy
        with strategy.scope(), model_recipe.building(recipe.seed):
            self.model = model_recipe.build_model()
            self.objective = recipe.objective(model=self.model)
            self.data = TrainingData(
                corpus, recipe, model_recipe, self.model.frontend.sample_rate, self.hosts, self._skip_bad
            )
            if has_unbuilt_layers(self.objective):
                batch = self.data.loader.batches(Draws.plain(np.zeros(1, int)))[0]
                self.objective(tf.nest.map_structure(tf.constant, batch), Context())
        if fresh:
            self.data.measure_features(self.model.frontend)
        if self._warm_start:
            self.fine_tuning_report = self._warm_start.load_weights(recipe.fine_tuning, self.objective)
        parameters = count_parameters(self.model)
        recipe.fine_tuning.freeze(self.objective)
        scaled = model_recipe.precision == "mixed_float16"
        self.trainer = TrainRunner(
            self.objective,
            self.objective,
            recipe.optimizer,
            Batch.spec(),
            strategy,
            loss_scale=LossScale(recipe.loss_scale, recipe.loss_scale_interval) if scaled else None,
            average_decay=recipe.average_decay,
            seed=recipe.seed,
            jit_compile=recipe.jit_compile,
        )
        self.evaluator = Evaluator(model_recipe, self.model, self.hosts, self._skip_bad)
        self.data.log_summary()
        frozen = parameters - count_parameters(self.model)
        size = f"{parameters:,} parameters" + f" ({frozen:,} frozen)" * bool(frozen)
        _log.info("Model: %s, %d tokens.", size, model_recipe.tokenizer.size)

    def record_start(self) -> None:
        """Writes all but checkpoints and metrics to the run folder."""
        clip_seconds = round(float(np.percentile(self.data.corpus.durations, 99)), 2)
        facts = {"corpus": self.fingerprint, "clip_seconds": clip_seconds}
        resuming.record_start(self.folder, self.config, self.operative_config, self.model_recipe.tokenizer, facts)
        if self.fine_tuning_report:
            files.write(self.folder.file("fine_tuning.json"), json.dumps(self.fine_tuning_report, indent=2) + "\n")


def count_parameters(layer: Any) -> int:
    return sum(math.prod(weight.shape) for weight in layer.trainable_weights)
