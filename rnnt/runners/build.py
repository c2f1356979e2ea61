"""From a config to the parts of a `Runner`, each built in the strategy's scope. Building writes no file."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gin
import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from rnnt.config.config import Config
from rnnt.config.registry import build, build_with
from rnnt.data.corpus import Corpus, hold_out
from rnnt.data.plan import Draws
from rnnt.data.report import audit_training_data
from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from rnnt.models.transducer import Transducer
from rnnt.module import Module, is_frozen, is_frozen_parameter, named_weights, uninitialized
from rnnt.recipe import ModelRecipe, Recipe, has_unbuilt_layers, named_sets
from rnnt.runners import resolve, sizing, time_budget
from rnnt.runners.eval_runner import Inspector
from rnnt.runners.evaluator import Evaluator
from rnnt.runners.faults import Watchdog
from rnnt.runners.gradients import LossScale
from rnnt.runners.hooks.final_report import Conclusion
from rnnt.runners.hooks.validation import Validation
from rnnt.runners.strategy import Hosts, describe, is_evaluator, make_strategy, spans_hosts
from rnnt.runners.train_runner import TrainRunner
from rnnt.runners.training_data import Stepper, TrainingData
from rnnt.runners.warm_start import WarmStart, prepare_to_resume
from rnnt.runs import resume
from rnnt.runs.folder import RunFolder
from rnnt.structs import Context
from rnnt.system import files

_log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """What a `Runner` is handed. It may make updates for `training_seconds`, which TRAIN_MINUTES bounds."""

    config: Config
    recipe: Recipe
    model: Transducer
    objective: Module
    hosts: Hosts
    stepper: Stepper
    validation: Validation
    run: resume.RunDefinition
    conclusion: Conclusion
    training_seconds: float = math.inf


def assemble(
    config: Config,
    folder: RunFolder,
    devices: str,
    audio_root: str | None,
    skip_bad: bool,
    given_data: Mapping[str, Any] | None = None,
    allow_changes: bool = False,
    began: float | None = None,
) -> Parts:
    """Joins the devices, reads the corpora, and builds the model and its steps, with the weights of step 0.

    Args:
        config: What to build.
        folder: The run folder. If it has a checkpoint, its tokenizer is used.
        devices: As `--devices`.
        audio_root: As for `load_corpus`.
        skip_bad: As for `load_corpus`.
        given_data: `train_data` and `eval_data` in the place of the config's.
        allow_changes: As `--allow_changes`.
        began: The `time.monotonic()` from which TRAIN_MINUTES counts; by default now.

    Raises:
        UserError: If the config or a corpus is faulty, or the folder holds something else than this run.
    """
    began = began or time.monotonic()
    config.check_values(allow_none=True)
    resume.check_claimable(folder)
    resumes, given = bool(folder.checkpoints.steps()), dict(given_data or {})
    load = functools.partial(load_corpus, audio_root=audio_root, skip_bad=skip_bad)
    unset = dict.fromkeys(name.upper() if name.upper() in config.values() else f"Recipe.{name}" for name in given)
    config = as_written = resolve.with_one_length(resolve.with_source_model(config, folder))
    if minutes := config.value("Recipe.train_minutes"):
        unset["TRAIN_MINUTES"] = None  # The stored config has the updates that they became.
    hosts = _join_devices(devices, config)
    if sizing.open_macros(config):
        source = given.get("train_data", config.value("Recipe.train_data"))
        with hosts.watchdog.watching("waiting for data", slow=True):
            given["train_data"] = read_training_corpus(source, config.value("Recipe.extra_columns"), load)
        machine = resolve.describe_machine(hosts)
        config = resolve.with_sizes(config, given["train_data"], machine, folder if resumes else None)
    warm_start = WarmStart(config) if not resumes and config.value("FineTuning.source") else None
    with config.active():
        recipe: Recipe = gin.get_configurable(Recipe)(**given)
        model_recipe: ModelRecipe = build(ModelRecipe)
        if model_recipe.precision == "auto":
            model_recipe.precision = resolve.choose_precision(config, hosts.strategy)
        _log.info("Devices: %s, %s.", describe(hosts.strategy), model_recipe.precision)
        with hosts.watchdog.watching("waiting for data", slow=True):
            corpus, eval_sets, held_out = read_corpora(recipe, load, folder if resumes else None)
            stored = config.with_values(unset, "Data from Python")  # It is to name no corpus that was not used.
            run = resume.RunDefinition(folder, stored, corpus.fingerprint(), model_recipe.tokenizer)
            run.held_out, run.allow_changes = held_out, allow_changes
            _prepare_tokenizer(run, recipe, model_recipe, corpus, warm_start, resumes)
            report_on_text(corpus, eval_sets, model_recipe, extendable=bool(warm_start))
            views = hosts.exchange([run.corpus_fingerprint, run.tokenizer.pieces, resumes])
        if any(view != views[0] for view in views):
            raise UserError("The workers see different corpora or run folders. Put both where every host reads them.")
        with hosts.together(slow=True):
            with hosts.strategy.scope(), model_recipe.building(recipe.seed):
                with uninitialized() if resumes or warm_start else contextlib.nullcontext():
                    model = model_recipe.build_model()
                data = TrainingData(corpus, recipe, model_recipe, model.frontend.sample_rate, hosts, skip_bad)
                objective = _build_objective(recipe, model, data)
                _prepare_weights(recipe, objective, data, run, warm_start, resumes)
            data.log_summary()
            trainer = _build_trainer(recipe, model_recipe.precision, objective, data, hosts)
            weights = named_weights(objective)
            inherited = (run.base or {}).get("weights", ())
            trainer.unsaved = {name for name in inherited if name in weights and is_frozen(weights[name])}
            evaluator = Evaluator(model_recipe, model, hosts, skip_bad)
        config.refuse_unused()
        validation = Validation(eval_sets, evaluator, Inspector(model_recipe, model), load)
        stepper = Stepper(trainer, data, hosts)
        conclusion = Conclusion(folder, model_recipe, model, stepper, validation, hosts, recipe)
        parts = Parts(config, recipe, model, objective, hosts, stepper, validation, run, conclusion)
        if minutes:
            parts = _fit_to_minutes(parts, as_written, given, began, resumes)
        elif recipe.from_scratch and not resumes and as_written.value("TRAIN_STEPS") is None:
            _log_duration(parts)
        run.operative_config = config.refuse_unused()
    run.clip_seconds = _clip_seconds(data.corpus, recipe, warm_start, folder)
    return parts


def count_parameters(layer: keras.layers.Layer) -> int:
    """Returns how many numbers a layer's weights hold, trained or frozen, apart from statistics."""
    return sum(math.prod(each.shape) for each in layer.weights if each.trainable or is_frozen_parameter(each))


def describe_parameters(layer: keras.layers.Layer) -> str:
    """Returns that number as text, with how many of them are frozen."""
    frozen = sum(math.prod(weight.shape) for weight in layer.weights if is_frozen_parameter(weight))
    return f"{count_parameters(layer):,}" + f" ({frozen:,} frozen)" * bool(frozen)


def _clip_seconds(corpus: Corpus, recipe: Recipe, warm_start: WarmStart | None, folder: RunFolder) -> float:
    """The length that nearly all training clips stay within. Fine-tuning on shorter clips does not lower it."""
    seconds = round(float(np.percentile(corpus.durations, 99)), 2)
    if not recipe.fine_tuning.inherit_model:
        return seconds
    before = warm_start.clip_seconds if warm_start else folder.record()["clip_seconds"]
    return max(seconds, before)


def _fit_to_minutes(parts: Parts, as_written: Config, given: Mapping[str, Any], began: float, resumes: bool) -> Parts:
    """Sets the deadline, and for a new run TRAIN_STEPS and what follows from it. The config must be active."""
    budget = 60 * as_written.value("Recipe.train_minutes")
    if resumes:
        return parts._replace(training_seconds=budget - (time.monotonic() - began))
    pace = _measure_pace(parts, budget)
    left = budget - max(parts.hosts.exchange(time.monotonic() - began))
    macros = resolve.length_for(as_written, parts.config, pace, left, parts.stepper.data.original)
    parts.config.rebind(macros, "TRAIN_MINUTES")
    parts.run.config = parts.run.config.with_values(macros, "TRAIN_MINUTES")
    recipe: Recipe = gin.get_configurable(Recipe)(**given)
    parts.stepper.trainer.reschedule(recipe.optimizer)
    training_seconds = left + time_budget.GRACE * budget - pace.duration(steps=0, evaluations=1)
    return parts._replace(recipe=recipe, training_seconds=training_seconds)


def _log_duration(parts: Parts) -> None:
    steps = parts.recipe.train_steps
    seconds = _measure_pace(parts, budget=0.0).duration(steps, math.ceil(steps / parts.recipe.eval_every))
    _log.info("Training will take about %s. TRAIN_MINUTES sets another length.", tqdm.format_interval(seconds))


def _measure_pace(parts: Parts, budget: float) -> time_budget.Pace:
    data = parts.stepper.data
    if parts.recipe.from_scratch and parts.recipe.train_steps > len(data.epoch(0)):
        with parts.hosts.watchdog.watching("waiting for data", slow=True):
            data.fill_cache()  # Or the first epoch's decoding would count for every epoch.
    return time_budget.measure_pace(parts.stepper, parts.validation, parts.conclusion.cost, parts.hosts, budget)


def _join_devices(devices: str, config: Config) -> Hosts:
    if is_evaluator():
        raise UserError(
            "TF_CONFIG makes this process the evaluator, which must not train. "
            "Run `rnnt train` or `rnnt evaluate --watch` in it."
        )
    compiles = config.value("Recipe.jit_compile") or devices.startswith("tpu")
    if compiles and not config.value("ModelRecipe.static_shapes"):
        raise UserError(
            "XLA and TPUs compile again for each batch shape. Bound their number with "
            "--gin.ModelRecipe.static_shapes='@StaticShapes()'."
        )
    watchdog = Watchdog(config.value("Recipe.stall_seconds"), config.value("Recipe.startup_seconds"))
    alone = watchdog.watching("starting the devices", slow=True)
    with watchdog.watching_without_python("waiting for every peer to join") if spans_hosts(devices) else alone:
        strategy = make_strategy(devices, config.value("Recipe.all_reduce"))
    return Hosts(strategy, watchdog)


def _prepare_tokenizer(
    run: resume.RunDefinition,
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
        run.folder.load_tokenizer(run.tokenizer)
    elif warm_start and not recipe.fine_tuning.new_vocabulary:
        warm_start.load_tokenizer(run.tokenizer)
        if recipe.fine_tuning.extend_vocabulary:
            extend_vocabulary(model_recipe, corpus)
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


def _prepare_weights(
    recipe: Recipe,
    objective: Module,
    data: TrainingData,
    run: resume.RunDefinition,
    warm_start: WarmStart | None,
    resumes: bool,
) -> None:
    """Loads, freezes and adapts, and measures the features' statistics unless they are loaded."""
    model, loaded = objective.model, set()
    if resumes:
        prepare_to_resume(recipe.fine_tuning, objective, run)
    elif warm_start:
        loaded = warm_start.load_weights(recipe.fine_tuning, objective, run)
    else:
        recipe.fine_tuning.freeze(objective)
    if not resumes and "frontend/mean" not in loaded:
        data.measure_features(model.frontend)
    if recipe.recompute:
        lists = (value for name, value in vars(model.encoder).items() if isinstance(value, list) and name[0] != "_")
        if not (blocks := [layer for layers in lists for layer in layers if isinstance(layer, Module)]):
            raise UserError(
                f"Recipe.recompute needs an encoder that holds its blocks in a list, and a "
                f"{type(model.encoder).__name__} does not. Set `recompute = True` on its layers instead."
            )
        for block in blocks:
            block.recompute = True
    _log.info("Model: %d tokens; parameters: %s.", model.joiner.vocabulary, describe_parameters(model))


def _build_trainer(recipe: Recipe, precision: str, objective: Module, data: TrainingData, hosts: Hosts) -> TrainRunner:
    if not callable(make := recipe.train_runner or TrainRunner):
        raise UserError("Recipe.train_runner must be a subclass of TrainRunner: @Name, without parentheses.")
    trainer = make(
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
    trainer.share_statistics, trainer.overlap_reduction = recipe.share_statistics, recipe.accumulation_steps == 1
    return trainer


Load = Callable[..., Corpus]


def read_training_corpus(source: Any, columns: Sequence[str] | str, load: Load) -> Corpus:
    """Loads TRAIN_DATA, with `Recipe.extra_columns`. Raises a `UserError` if there is none, or it is faulty."""
    if not source:
        raise UserError("The config names no corpus. Pass --gin.TRAIN_DATA=PATH, or in Python train_data=.")
    return _load_as("TRAIN_DATA", load, source, columns=[columns] if isinstance(columns, str) else columns)


def read_corpora(
    recipe: Recipe, load: Load, resumed: RunFolder | None
) -> tuple[Corpus, dict[str, Corpus], Corpus | None]:
    """Loads a run's corpora.

    Args:
        recipe: Names them.
        load: `load_corpus`, with the command's flags.
        resumed: The run's folder, if it has begun. What it held out stays held out, even if the corpus has changed.

    Returns:
        The training corpus within the batch plan's limits, the evaluation sets, and what was held out, if anything.
    """
    corpus, notes = recipe.batch_plan.usable(read_training_corpus(recipe.train_data, recipe.extra_columns, load))
    for note in notes:
        _log.warning("%s", note)
    sets = {name: _load_as("EVAL_DATA", load, source) for name, source in named_sets(recipe.eval_data).items()}
    if sets or not recipe.held_out:
        return corpus, sets, None
    if resumed and files.exists(listing := resumed.file("held_out.jsonl")):
        held = _load_as("The held-out set", load, listing)
        ids = set(held.ids())
        return corpus.select(np.array([each not in ids for each in corpus.ids()])), {"eval": held}, None
    corpus, held, note = hold_out(corpus, recipe.held_out)
    _log.warning("%s", note)
    return corpus, {"eval": held}, held


def extend_vocabulary(recipe: ModelRecipe, corpus: Corpus) -> None:
    """Adds to the tokenizer each character of the corpus that it lacks."""
    characters: set[str] = set()
    for text in corpus.texts():
        characters.update(recipe.training_text(text))
    before = recipe.tokenizer.size
    recipe.tokenizer.extend(recipe.tokenizer.missing(sorted(characters)))
    added = recipe.tokenizer.pieces[before:]
    _log.info("The vocabulary is extended by %d characters: %s", len(added), " ".join(added[:50]) or "none is missing.")


def report_on_text(corpus: Corpus, sets: Mapping[str, Corpus], recipe: ModelRecipe, extendable: bool) -> None:
    """Logs how transcripts are rewritten, what the tokenizer cannot write, and what is not held out."""
    if recipe.sentence_style and (rewriting := recipe.style.describe(map(recipe.normalizer, corpus.texts()))):
        _log.info("%s", rewriting)
    extending = "To add them, start in a new --model_dir with --gin.FineTuning.extend_vocabulary=True."
    fix = f"{extending} Or change the text." if extendable else None
    for note in audit_training_data(corpus, sets, recipe.training_text, recipe.tokenizer, fix):
        _log.warning("%s", note)


def _load_as(macro: str, load: Load, source: Any, **options: Any) -> Corpus:
    try:
        return load(source, **options)
    except UserError as error:  # The faulty corpus may be one that the user left as the recipe has it.
        raise UserError(f"{macro}: {error}") from error
