"""What may change when a run goes on, and what a run folder records of how it was started."""

import dataclasses
import importlib.metadata
import json
import logging
import os
import platform
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from rnnt import __version__
from rnnt.config.bindings import Config, differences
from rnnt.data.tokenizers import Tokenizer
from rnnt.errors import UserError
from rnnt.runs.folder import RunFolder
from rnnt.system import files

_log = logging.getLogger(__name__)

_FIXED = (
    "ModelRecipe.normalizer",
    "ModelRecipe.tokenizer",
    "ModelRecipe.model",
    "Recipe.seed",
    "Recipe.batch_plan",
    "Recipe.splicing",
    "Recipe.optimizer",
    "Recipe.fine_tuning",
)


def locate(
    gin_files: Sequence[str] | str,
    overrides: Sequence[str],
    model_dir: str | os.PathLike[str] | None,
    search_path: Sequence[str],
) -> tuple[Config, RunFolder]:
    """The config and the run folder, of which either may follow from the other."""
    gin_files = [gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files
    if not gin_files:
        if model_dir is None:
            raise UserError("Name a config, as in --gin_file=demo.gin, or the --model_dir of a run to go on with.")
        return RunFolder(model_dir).training_config(overrides), RunFolder(model_dir)
    name = os.path.splitext(os.path.basename(gin_files[-1]))[0]
    return Config(gin_files, overrides, search_path), RunFolder(model_dir or os.path.join("runs", name))


def check_claimable(folder: RunFolder) -> None:
    """Refuses a folder in which a new run would overwrite someone's files."""
    if files.exists(folder.path) and not files.is_dir(folder.path):
        raise UserError(f"{folder.path} is a file. Give a folder as --model_dir.")
    if not files.exists(folder.file("run.json")):
        for name in ("config.gin", "operative_config.gin", "metrics.jsonl", "tokenizer"):
            if files.exists(folder.file(name)):
                raise UserError(f"{folder.path} is no run folder, yet has a {name}. Choose another --model_dir.")


@dataclasses.dataclass
class RunDefinition:
    """What makes a run the one that it is: all that its folder records, apart from checkpoints and metrics.

    Attributes:
        folder: Where it is recorded.
        config: To be stored as `config.gin`.
        corpus_fingerprint: Of the training corpus.
        tokenizer: To be stored with a run's first start.
        clip_seconds: The length that nearly all training clips stay within.
        operative_config: Every setting that was used, as gin text.
        fine_tuning_report: What was taken from another model, if anything.
    """

    folder: RunFolder
    config: Config
    corpus_fingerprint: str
    tokenizer: Tokenizer
    clip_seconds: float = 0.0
    operative_config: str = ""
    fine_tuning_report: Mapping[str, Any] | None = None

    def check_unchanged(self) -> None:
        """Refuses to go on with another model, tokenizer, corpus, seed, batch, optimizer or starting point."""
        configs = self.folder.training_config(), self.config
        changes = differences(*(each.settings(_FIXED, ignoring=["TRAIN_STEPS"]) for each in configs))
        if not changes and self.folder.record()["corpus"] != self.corpus_fingerprint:
            changes = ["the training corpus: its ids, durations, texts, order or weights differ"]
        if changes:
            raise UserError(
                "\n  ".join([f"{self.folder.path} was trained with other settings:", *changes])
                + "\nUndo the change to go on, or choose another --model_dir to start anew."
            )

    def log_changes(self) -> None:
        """Logs each setting that differs from the stored config's."""
        saved = self.folder.training_config()
        keys = saved.settings().keys() | self.config.settings().keys()
        for change in differences(saved.settings(keys), self.config.settings(keys)):
            _log.info("Changed since the run was saved: %s", change)

    def write(self) -> None:
        """Records the definition in the folder, with the command and the libraries' versions."""
        folder = self.folder
        versions = {name: importlib.metadata.version(name) for name in ("keras", "numpy", "gin-config")}
        versions |= {"tensorflow": tf.__version__, "python": platform.python_version()}
        facts = {"corpus": self.corpus_fingerprint, "clip_seconds": self.clip_seconds}
        folder.write_record(
            {**facts, "command": shlex.join(sys.orig_argv), "versions": {"rnnt": __version__, **versions}}
        )
        if not folder.checkpoints.steps():
            self.tokenizer.save(folder.tokenizer)
        files.write(folder.file("config.gin"), self.config.text())
        files.write(folder.file("operative_config.gin"), self.operative_config)
        if self.fine_tuning_report:
            files.write(folder.file("fine_tuning.json"), json.dumps(self.fine_tuning_report, indent=2) + "\n")
