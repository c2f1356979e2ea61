"""From a model's name to its config, tokenizer and weights."""

import os

from rnnt.runs.folder import RunFolder


def open_model(name: str | os.PathLike[str]) -> RunFolder:
    """Opens what `--model_dir`, `INIT_FROM` or `Recognizer.load` was given, for reading."""
    return RunFolder(name)
