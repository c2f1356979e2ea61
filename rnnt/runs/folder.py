"""A run folder: self-contained, so that it can be moved, and loaded with nothing else."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rnnt.config.bindings import Config
from rnnt.config.registry import build
from rnnt.errors import UserError
from rnnt.models import Transducer
from rnnt.module import named_weights
from rnnt.recipe import ModelRecipe
from rnnt.runs.checkpoints import Checkpoints
from rnnt.system import files

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MODEL_PREFIX = "model/"
"""Where a checkpoint, which holds the whole objective, has the model's weights."""


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.resolve(path)
        self.checkpoints = Checkpoints(self.file("checkpoints"))
        self.tokenizer = self.file("tokenizer")

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def record(self) -> dict[str, Any]:
        """The content of `run.json`: the format version, facts about the corpus, versions and the command."""
        path = self.file("run.json")
        if files.exists(self.file("export.json")) and not files.exists(path):
            raise UserError(f"{self.path} is an export, which can only transcribe. Give the run that it was made from.")
        if not files.exists(path):
            raise UserError(f"{self.path} is not a run folder: it has no run.json. Give the --model_dir of a training.")
        try:
            record = json.loads(files.read_bytes(path))
            newer = record["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged. Restore it from a copy of the run.") from error
        if newer:
            raise UserError(
                f"{self.path} has format version {record['format_version']}, and this rnnt reads up to "
                f"{FORMAT_VERSION}. Upgrade rnnt."
            )
        return record

    def write_record(self, facts: Mapping[str, Any]) -> None:
        files.write(self.file("run.json"), json.dumps({"format_version": FORMAT_VERSION, **facts}, indent=2) + "\n")

    def config(self, overrides: Iterable[str] = ()) -> Config:
        """The run's config for inference, which needs none of the classes that only training uses."""
        return self.training_config(overrides).for_inference()

    def training_config(self, overrides: Iterable[str] = ()) -> Config:
        """The run's whole config."""
        self.record()
        return Config([self.file("config.gin")], overrides)

    def build_recipe(self) -> ModelRecipe:
        """With the run's tokenizer. Call it while the run's config is active."""
        recipe: ModelRecipe = build(ModelRecipe)
        recipe.tokenizer.load(self.tokenizer)
        return recipe

    def build_model(self) -> tuple[ModelRecipe, Transducer]:
        """The run's model, not yet with its weights. Call it while the run's config is active."""
        recipe = self.build_recipe()
        with recipe.building():
            return recipe, recipe.build_model()

    def load_weights(self, model: Transducer, checkpoint: str | int | None = None) -> str:
        """Returns a description of what was loaded."""
        arrays, description = self.checkpoints.weights(checkpoint)
        stored = {name.removeprefix(_MODEL_PREFIX): x for name, x in arrays.items() if name.startswith(_MODEL_PREFIX)}
        weights = named_weights(model)
        check_fit(self.path, stored, {name: tuple(weight.shape) for name, weight in weights.items()})
        for name, weight in weights.items():
            weight.assign(stored[name])
        _log.info("Loaded %s from %s.", description, self.path)
        return description


def load_recipe(model_dir: str) -> ModelRecipe:
    """A run's normaliser and tokenizer, without building its model."""
    folder = RunFolder(model_dir)
    with folder.config().active():
        return folder.build_recipe()


def check_fit(source: str, stored: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses weights that are not exactly the model's."""
    for name in sorted(stored.keys() | shapes.keys()):
        there, here = stored[name].shape if name in stored else "absent", shapes.get(name, "absent")
        if there != here:
            raise UserError(
                f"The checkpoint in {source} does not fit the model: {name} is {there} there and {here} here. "
                "Use the config and the code that the run was trained with."
            )
