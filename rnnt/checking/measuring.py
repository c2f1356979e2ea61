"""The work of a check. It goes through the same parts as training and evaluation do."""

import json
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Sequence

import numpy as np

from rnnt.checking.results import Arrays, Measured, Reference
from rnnt.config.bindings import Config
from rnnt.config.registry import build
from rnnt.decoding.options import SearchOptions
from rnnt.recipe import ModelRecipe
from rnnt.runners.assembly import Parts, assemble
from rnnt.runners.evaluation.evaluator import Evaluator
from rnnt.runs.folder import RunFolder
from rnnt.structs import Batch
from rnnt.system import files

_CLIPS, _TIMED_UPDATES = 8, 5
_SEARCHES = {"greedy search": SearchOptions(), "beam search": SearchOptions(beam=4)}
# The demo's Conformer, with batch norm and a CTC loss, and an LSTM predictor. Nothing in an update is left to chance.
_BINDINGS = (
    "Transducer.predictor = @LstmPredictor",
    "LstmPredictor.units = 64",
    "BATCH_SECONDS = 30",  # All the clips make one update.
    "DROPOUT = 0.0",
    "Recipe.optimizer = @AdamW()",
    "AdamW.learning_rate = @CosineSchedule()",
    "Recipe.waveform_augmentations = []",
    "TransducerObjective.augmentation = None",
    "BatchPlan.speeds = (1.0,)",
    "Recipe.average_decay = None",
    "Recipe.loss_scale = 16",  # Low enough that float16 does not skip the first update.
    "EVAL_DATA = None",
    "LEARNING_RATE = 5e-3",
    "WARMUP_STEPS = 10",
    "TRAIN_STEPS = 150",
)


def config_for(devices: str, precision: str, overrides: Sequence[str]) -> Config:
    """Returns the config of a check, with the user's overrides."""
    own = [*_BINDINGS, f"PRECISION = '{precision}'"]
    if devices.startswith("tpu") or Config(["demo.gin"], overrides).value("Recipe.jit_compile"):
        own.append("ModelRecipe.static_shapes = @StaticShapes()")
    with tempfile.TemporaryDirectory() as folder:  # As overrides, those that the user's leave unused would be refused.
        files.write(path := os.path.join(folder, "check.gin"), "\n".join(own))
        return Config(["demo.gin", path], overrides)


def measure_reference(overrides: Sequence[str]) -> Reference:
    """Measures on the CPU in float32.

    The searches get a model that has learnt the clips by heart. An untrained one's choices are near ties, which
    rounding would decide.
    """
    parts = _assemble("cpu", "float32", overrides)
    trainer, batches = parts.stepper.trainer, _batches(parts)
    initial = trainer.state()
    with parts.config.active():
        first_seconds = _timed_update(parts, batches)
        for _ in range(parts.recipe.train_steps - 1):
            parts.stepper.update(batches)
    fitted = trainer.state()
    measured = _measure(parts, initial, fitted)
    return Reference(measured._replace(seconds={**measured.seconds, "first update": first_seconds}), initial, fitted)


def measure(devices: str, precision: str, overrides: Sequence[str], reference: Reference) -> Measured:
    """Measures on some devices, from the reference's weights. Every host must call it."""
    return _measure(_assemble(devices, precision, overrides), reference.initial, reference.fitted)


def _assemble(devices: str, precision: str, overrides: Sequence[str]) -> Parts:
    lines = files.read_text(files.resolve("rnnt://demo/train.jsonl")).splitlines()[:_CLIPS]
    rows = [json.loads(line) for line in lines]
    config, root = config_for(devices, precision, overrides), files.resolve("rnnt://demo")
    log = logging.getLogger("rnnt.runners")
    level = log.level
    log.setLevel(logging.WARNING)  # A run's opening lines would fall between the report's.
    try:
        with tempfile.TemporaryDirectory() as unused:
            return assemble(config, RunFolder(unused), devices, root, False, {"train_data": rows})
    finally:
        log.setLevel(level)


def _batches(parts: Parts) -> list[Batch]:
    """This host's share of the fullest update. With one clip, every replica but the first would only get filler."""
    data = parts.stepper.data
    return data.load(max(data.epoch(0), key=lambda draws: len(draws.indices)))


def _measure(parts: Parts, initial: Arrays, fitted: Arrays) -> Measured:
    trainer, data, batches = parts.stepper.trainer, parts.stepper.data, _batches(parts)
    with parts.config.active():
        trainer.restore(initial)
        seconds = {"first update": _timed_update(parts, batches)}
        seconds["update"] = statistics.median(_timed_update(parts, batches) for _ in range(_TIMED_UPDATES))
        trainer.restore(initial)
        loss = parts.stepper.update(batches).loss
        gradients, after = trainer.gradients(), trainer.state()
        weights = (name for name in initial if name.startswith("weights/"))
        changes = {name.removeprefix("weights/"): after[name] - initial[name] for name in weights}

        trainer.restore(fitted)
        recipe: ModelRecipe = build(ModelRecipe)
        recipe.tokenizer, transcripts = parts.run.tokenizer, {}
        for name, options in _SEARCHES.items():
            evaluator = Evaluator(recipe, parts.model, parts.hosts, options=options)
            evaluator.score(data.corpus)  # It traces, and compiles for these shapes.
            evaluator.runner.seconds = 0.0
            scored = evaluator.score(data.corpus)
            transcripts[name], seconds[name] = [each.hypothesis for each in scored], evaluator.runner.seconds
    return Measured(loss, gradients, changes, np.array([each.loss for each in scored]), transcripts, seconds)


def _timed_update(parts: Parts, batches: Sequence[Batch]) -> float:
    began = time.perf_counter()
    parts.stepper.update(batches)
    next(iter(parts.stepper.trainer.trainable_weights.values())).numpy()  # An accelerator may still be at work.
    return time.perf_counter() - began
