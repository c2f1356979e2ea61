"""What may change when a run goes on, and what a run folder records of how it was started."""

import importlib.metadata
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


def check_unchanged(folder: RunFolder, saved: Config, config: Config, corpus_fingerprint: str) -> None:
    """Refuses to go on with another model, tokenizer, corpus, seed, batch, optimizer or starting point."""
    changes = differences(*(each.settings(_FIXED, ignoring=["TRAIN_STEPS"]) for each in (saved, config)))
    if not changes and folder.record()["corpus"] != corpus_fingerprint:
        changes = ["the training corpus: its ids, durations, texts, order or weights differ"]
    if changes:
        raise UserError(
            "\n  ".join([f"{folder.path} was trained with other settings:", *changes])
            + "\nUndo the change to go on, or choose another --model_dir to start anew."
        )


def log_changes(saved: Config, config: Config) -> None:
    keys = saved.settings().keys() | config.settings().keys()
    for change in differences(saved.settings(keys), config.settings(keys)):
        _log.info("Changed since the run was saved: %s", change)


def check_claimable(folder: RunFolder) -> None:
    """Refuses a folder in which a new run would overwrite someone's files."""
    if files.exists(folder.path) and not files.is_dir(folder.path):
        raise UserError(f"{folder.path} is a file. Give a folder as --model_dir.")
    if not files.exists(folder.file("run.json")):
        for name in ("config.gin", "operative_config.gin", "metrics.jsonl", "tokenizer"):
            if files.exists(folder.file(name)):
                raise UserError(f"{folder.path} is no run folder, yet has a {name}. Choose another --model_dir.")


def record_start(
    folder: RunFolder, config: Config, operative: str, tokenizer: Tokenizer, facts: Mapping[str, Any]
) -> None:
    versions = {name: importlib.metadata.version(name) for name in ("keras", "numpy", "gin-config")}
    versions |= {"tensorflow": tf.__version__, "python": platform.python_version()}
    folder.write_record(
        {
            **facts,
            "command": shlex.join(sys.orig_argv),
            "versions": {"rnnt": __version__, **versions},
        }
    )
    if not folder.checkpoints.steps():
        tokenizer.save(folder.tokenizer)
    files.write(folder.file("config.gin"), config.text())
    files.write(folder.file("operative_config.gin"), operative)
