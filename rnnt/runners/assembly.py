"""From a config to the parts of a `Runner`, each built in the strategy's scope. Building writes no file."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import gin
import keras
import numpy as np
import tensorflow as tf

from rnnt.config.bindings import Config
from rnnt.config.registry import build
from rnnt.config.supplying import build_with
from rnnt.data.corpus import Corpus
from rnnt.data.plan import Draws
from rnnt.data.reports.audit import audit_training_data
from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from rnnt.models.transducer import Transducer
from rnnt.module import Module
from rnnt.recipe import ModelRecipe, Recipe, has_unbuilt_layers, named_sets
from rnnt.runners.distribute.devices import describe, make_strategy, spans_hosts
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.evaluation.evaluator import Evaluator
from rnnt.runners.evaluation.inspection import Inspector
from rnnt.runners.evaluation.validation import Validation
from rnnt.runners.faults.watchdog import Watchdog
from rnnt.runners.loss_scale import LossScale
from rnnt.runners.stepper import Stepper
from rnnt.runners.train_runner import TrainRunner
from rnnt.runners.training_data import TrainingData
from rnnt.runners.warm_start import WarmStart
from rnnt.runs import resuming
from rnnt.runs.folder import RunFolder
from rnnt.structs import Context

_log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """What a `Runner` is handed."""

    config: Config
    recipe: Recipe
    model: Transducer
    objective: Module
    hosts: Hosts
    stepper: Stepper
    validation: Validation
    run: resuming.RunDefinition


def assemble(
    config: Config,
    folder: RunFolder,
    devices: str,
    audio_root: str | None,
    skip_bad: bool,
    given_data: Mapping[str, Any] | None = None,
    stored_config: Config | None = None,
) -> Parts:
    """Joins the devices, reads the corpora, and builds the model and its steps, with initial weights.

    Args:
        config: What to build.
        folder: The run folder. If it has a checkpoint, its tokenizer is used.
        devices: As `--devices`.
        audio_root: As for `load_corpus`.
        skip_bad: As for `load_corpus`.
        given_data: `train_data` and `eval_data` in the place of the config's.
        stored_config: What the folder is to record, if that is not `config`.

    Raises:
        UserError: If the config or a corpus is faulty, or the folder holds something else than this run.
    """
    config.check_values(allow_none=True)
    resuming.check_claimable(folder)
    resumes = bool(folder.checkpoints.steps())
    warm_start = WarmStart(config) if not resumes and config.value("FineTuning.source") else None
    load = functools.partial(load_corpus, audio_root=audio_root, skip_bad=skip_bad)
    with config.active():
        recipe: Recipe = gin.get_configurable(Recipe)(**(given_data or {}))
        model_recipe: ModelRecipe = build(ModelRecipe)
        hosts = _join_devices(devices, recipe, model_recipe)
        with hosts.watchdog.watching("waiting for data", slow=True):
            corpus, eval_sets = _read_corpora(recipe, load)
            run = resuming.RunDefinition(folder, stored_config or config, corpus.fingerprint(), model_recipe.tokenizer)
            _prepare_tokenizer(run, recipe, model_recipe, corpus, warm_start, resumes)
            for note in audit_training_data(corpus, eval_sets, model_recipe.normalizer, model_recipe.tokenizer):
                _log.warning("%s", note)
            views = hosts.exchange([run.corpus_fingerprint, run.tokenizer.pieces, resumes])
        if any(view != views[0] for view in views):
            raise UserError("The workers see different corpora or run folders. Put both where every host reads them.")
        with hosts.together(slow=True):
            with hosts.strategy.scope(), model_recipe.building(recipe.seed):
                model = model_recipe.build_model()
                data = TrainingData(corpus, recipe, model_recipe, model.frontend.sample_rate, hosts, skip_bad)
                objective = _build_objective(recipe, model, data)
            if not resumes:
                data.measure_features(model.frontend)
            if warm_start:
                run.fine_tuning_report = warm_start.load_weights(recipe.fine_tuning, objective)
            data.log_summary()
            _freeze(recipe, model, objective)
            trainer = _build_trainer(recipe, model_recipe.precision, objective, data, hosts)
            run.clip_seconds = round(float(np.percentile(data.corpus.durations, 99)), 2)
            evaluator = Evaluator(model_recipe, model, hosts, skip_bad, clip_seconds=run.clip_seconds)
        run.operative_config = config.refuse_unused()
    validation = Validation(eval_sets, evaluator, Inspector(model_recipe, model), load)
    return Parts(config, recipe, model, objective, hosts, Stepper(trainer, data, hosts), validation, run)


def unsetting(config: Config, settings: Iterable[str]) -> list[str]:
    """Overrides that empty some of `Recipe`'s settings, so that a stored config names no corpus that was not used."""
    return [f"{name.upper() if name.upper() in config.values() else f'Recipe.{name}'}=None" for name in settings]


def count_parameters(layer: keras.layers.Layer) -> int:
    """Returns how many numbers a layer's trainable weights hold."""
    return sum(math.prod(weight.shape) for weight in layer.trainable_weights)


def _join_devices(devices: str, recipe: Recipe, model_recipe: ModelRecipe) -> Hosts:
    if (recipe.jit_compile or devices.startswith("tpu")) and not model_recipe.static_shapes:
        raise UserError(
            "XLA and TPUs compile again for each batch shape. Bound their number with "
            "--gin.ModelRecipe.static_shapes='@StaticShapes()'."
        )
    watchdog = Watchdog(recipe.stall_seconds, recipe.startup_seconds)
    alone = watchdog.watching("starting the devices", slow=True)
    with watchdog.watching_without_python("waiting for every peer to join") if spans_hosts(devices) else alone:
        strategy = make_strategy(devices, recipe.all_reduce)
    _log.info("Devices: %s, %s.", describe(strategy), model_recipe.precision)
    return Hosts(strategy, watchdog)


def _read_corpora(recipe: Recipe, load: Callable[..., Corpus]) -> tuple[Corpus, dict[str, Corpus]]:
    """The training corpus within the batch plan's limits, and the evaluation sets."""

    def load_as(macro: str, source: Any, **options: Any) -> Corpus:
        try:
            return load(source, **options)
        except UserError as error:  # The faulty corpus may be one that the user left as the recipe has it.
            raise UserError(f"{macro}: {error}") from error

    corpus, notes = recipe.batch_plan.usable(load_as("TRAIN_DATA", recipe.train_data, columns=recipe.extra_columns))
    for note in notes:
        _log.warning("%s", note)
    return corpus, {name: load_as("EVAL_DATA", source) for name, source in named_sets(recipe.eval_data).items()}


def _prepare_tokenizer(
    run: resuming.RunDefinition,
    recipe: Recipe,
    model_recipe: ModelRecipe,
    corpus: Corpus,
    warm_start: WarmStart | None,
    resumes: bool,
) -> None:
    """Takes the run's own tokenizer, or else the fine-tuning source's, or else trains one."""
    if resumes:
        run.check_unchanged()
        run.log_changes()
        run.tokenizer.load(run.folder.tokenizer)
    elif warm_start and not recipe.fine_tuning.new_vocabulary:
        warm_start.load_tokenizer(run.tokenizer)
    else:
        run.tokenizer.train(map(model_recipe.normalizer, corpus.texts()))


def _build_objective(recipe: Recipe, model: Transducer, data: TrainingData) -> Module:
    objective = build_with(
        recipe.objective, always={"model": model}, **({"classes": data.classes} if data.classes else {})
    )
    if has_unbuilt_layers(objective):
        batch = data.loader.batches(Draws.plain(np.zeros(1, int)))[0]
        objective(tf.nest.map_structure(tf.constant, batch), Context())
    return objective


def _freeze(recipe: Recipe, model: Transducer, objective: Module) -> None:
    parameters = count_parameters(model)
    recipe.fine_tuning.freeze(objective)
    frozen = parameters - count_parameters(model)
    size = f"{parameters:,} parameters" + f" ({frozen:,} frozen)" * bool(frozen)
    _log.info("Model: %s, %d tokens.", size, model.joiner.vocabulary)


def _build_trainer(recipe: Recipe, precision: str, objective: Module, data: TrainingData, hosts: Hosts) -> TrainRunner:
    if not callable(make := recipe.train_runner or TrainRunner):
        raise UserError("Recipe.train_runner must be a subclass of TrainRunner: @Name, without parentheses.")
    return make(
        objective,
        objective,
        recipe.optimizer,
        data.batch_spec,
        hosts.strategy,
        loss_scale=LossScale(recipe.loss_scale, recipe.loss_scale_interval) if precision == "mixed_float16" else None,
        average_decay=recipe.average_decay,
        seed=recipe.seed,
        jit_compile=recipe.jit_compile,
    )
