"""Fills in what a config leaves to its source model, its corpus and the machine."""

import logging
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

from rnnt.config.bindings import Config
from rnnt.data.corpus import Corpus
from rnnt.errors import UserError
from rnnt.pretrained.opening import open_model
from rnnt.runs.folder import RunFolder
from rnnt.system import bfloat16

_log = logging.getLogger(__name__)

_INHERITED = (
    "ModelRecipe.model",
    "ModelRecipe.normalizer",
    "ModelRecipe.search",
    "ModelRecipe.batch_seconds",
    "ModelRecipe.eval_loss",
    "TransducerObjective.augmentation",
)
_SIZED = ("BATCH_SECONDS", "TRAIN_STEPS", "WARMUP_STEPS", "EVAL_EVERY", "LEARNING_RATE")
_LEAST_BATCH_SECONDS, _LEAST_STEPS = 24, 100
_WIDE = 512  # From here on matrix products take most of an update.
_FILLED = 0.9  # The share of an update's seconds that is audio: the rest is padding, or too short for another clip.


def with_source_model(config: Config, folder: RunFolder) -> Config:
    """Returns the config with its source's model, if `FineTuning.inherit_model` asks for that.

    A run that has begun takes the model from its own folder, so it does not change with its source's config.
    """
    if not config.value("FineTuning.inherit_model"):
        return config
    if not (name := config.value("FineTuning.source")):
        raise UserError("Name the model to fine-tune: --gin.INIT_FROM=hf://OWNER/NAME, or a run folder.")
    begun = bool(folder.checkpoints.steps())
    source = (folder if begun else open_model(str(name))).training_config()
    learns = source.settings(["ModelRecipe.tokenizer"])["ModelRecipe.tokenizer"] != "@HuggingFaceTokenizer()"
    keeps_tokenizer = learns or not config.value("FineTuning.new_vocabulary")
    return config.inheriting(source, [*_INHERITED, *["ModelRecipe.tokenizer"] * keeps_tokenizer])


def unsized(config: Config) -> list[str]:
    """Returns the macros that a config leaves to be chosen from the corpus, by setting them to None."""
    values = config.values()
    return [name for name in _SIZED if name in values and values[name] is None]


def sizes_for(config: Config, corpus: Corpus, folder: RunFolder) -> dict[str, float]:
    """Chooses the `unsized` macros, for fine-tuning. A run that has begun keeps those that it chose.

    Training hears 2.5 * hours ** 0.8 hours: nearly three epochs of half an hour, and one of a hundred hours or more.
    """
    names = unsized(config)
    if folder.checkpoints.steps():
        stored = folder.training_config()
        return {name: stored.value(name) for name in names}
    speeds: Sequence[float] = config.value("BatchPlan.speeds")
    durations = corpus.durations[corpus.durations <= config.value("BatchPlan.max_seconds")]
    longest, hours = np.max(durations, initial=0.0) / min(speeds), float(durations.sum()) / 3600
    batch = config.value("BATCH_SECONDS") or max(_LEAST_BATCH_SECONDS, math.ceil(longest))
    heard = 3600 * max(2.5 * hours**0.8, hours)
    steps = config.value("TRAIN_STEPS") or max(_LEAST_STEPS, 20 * round(heard / (_FILLED * batch) / 20))
    evaluations = max(2, min(round(hours), 20))
    chosen = {
        "BATCH_SECONDS": batch,
        "TRAIN_STEPS": steps,
        "WARMUP_STEPS": max(1, min(steps // 20, 500)),
        "EVAL_EVERY": math.ceil(steps / evaluations),
        "LEARNING_RATE": 5e-4 if config.value("FineTuning.adapter_rank") else 5e-5,
    }
    _log.info("Chosen for %.2f hours of speech: %s.", hours, ", ".join(f"{name} = {chosen[name]}" for name in names))
    return {name: chosen[name] for name in names}


def choose_precision(config: Config, strategy: tf.distribute.Strategy) -> Literal["float32", "mixed_bfloat16"]:
    """Returns what PRECISION = 'auto' means for training on these devices, and warns if that is not float32."""
    widths = [config.value(key) or 0 for key in config.settings(["Transducer.encoder"]) if key.endswith(".width")]
    device = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type
    if device != "CPU" or max(widths, default=0) < _WIDE or bfloat16.why_slow():
        return "float32"
    _log.warning(
        "This CPU is faster in bfloat16, so PRECISION = 'auto' trains in mixed_bfloat16. The tuned model is stored "
        "and used in float32. --gin.PRECISION=float32 trains in that too."
    )
    return "mixed_bfloat16"
