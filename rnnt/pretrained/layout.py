"""The files of a model in the layout of `transformers`. Nothing here unpickles, or runs a model's code."""

import hashlib
import os
from typing import Any

import ml_dtypes  # noqa: F401  # Teaches NumPy bfloat16, in which some models are stored.
import numpy as np
import safetensors

from rnnt.errors import UserError
from rnnt.system import files

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PROCESSOR, _EXTRACTOR = "processor_config.json", "preprocessor_config.json"


def read_json(folder: str, name: str) -> dict[str, Any]:
    """Returns the object in one of the folder's files. Raises a `UserError` if that is missing or damaged."""
    path = os.path.join(folder, name)
    try:
        content = files.read_json(path)
    except FileNotFoundError as error:
        raise UserError(f"{folder} has no {name}. Give a model in the layout of transformers.") from error
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. Fetch it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no JSON object. Fetch it again.")
    return content


def read_processor(folder: str) -> dict[str, Any]:
    """Returns the processor's settings, with those of the features under "feature_extractor" wherever they are kept."""
    processor = read_json(folder, _PROCESSOR) if _has(folder, _PROCESSOR) else {}
    if "feature_extractor" not in processor:
        processor["feature_extractor"] = read_json(folder, _EXTRACTOR)
    return processor


def has_settings(folder: str) -> bool:
    """Says whether the folder has the JSON files that describe a model."""
    return _has(folder, "config.json") and _has(folder, "tokenizer.json") and _has(folder, _PROCESSOR, _EXTRACTOR)


def has_weights(folder: str) -> bool:
    """Says whether the folder has all of its model's safetensors files."""
    return all(_has(folder, name) for name in _weight_files(folder))


def weights_digest(folder: str) -> str:
    """Returns the SHA-256 of each safetensors file, as the Hub lists it. Raises a `UserError` if one is missing."""
    digests = []
    for name in _weight_files(folder):
        if not _has(folder, name):
            raise UserError(f"{folder} has no {name}.")
        with open(os.path.join(folder, name), "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


class Tensors:
    """The tensors in a folder's safetensors files, read one at a time.

    Attributes:
        shapes: Of each, by name.

    Raises:
        UserError: If a file is missing or damaged.
    """

    def __init__(self, folder: str) -> None:
        self._files: dict[str, Any] = {}
        for name in _weight_files(folder):
            path = os.path.join(folder, name)
            if not _has(folder, name):
                raise UserError(
                    f"{folder} has no {name}. Weights are read from safetensors files only, because loading a pickle "
                    "(.bin, .pt, .nemo) can run code."
                )
            try:
                # Mapped pages would stay resident, as a second copy of the model.
                file = safetensors.safe_open(path, "numpy", backend="pread")
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged: {error}. Delete it, and fetch it again.") from error
            self._files |= dict.fromkeys(file.keys(), file)
        self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor in float32."""
        return self.read_as_stored(name).astype(np.float32, copy=False)

    def read_as_stored(self, name: str) -> np.ndarray:
        return self._files[name].get_tensor(name)


def _weight_files(folder: str) -> list[str]:
    if _has(folder, _WEIGHTS) or not _has(folder, _INDEX):
        return [_WEIGHTS]
    return sorted({os.path.basename(name) for name in read_json(folder, _INDEX).get("weight_map", {}).values()})


def _has(folder: str, *alternatives: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in alternatives)
