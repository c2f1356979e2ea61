"""A fine-tuned run's weights: those of its source, with the run's changes and adapters on top."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from rnnt.errors import UserError
from rnnt.fine_tuning import adapters
from rnnt.runs.folder import ModelFolder, RunFolder

Opener = Callable[[str], ModelFolder]


class TunedRun(RunFolder):
    """A run folder whose `weights` are whole and plain, whatever its checkpoints leave to its source or to adapters.

    Args:
        path: The folder.
        open_model: Opens the source.
    """

    def __init__(self, path: str | os.PathLike[str], open_model: Opener) -> None:
        super().__init__(path)
        self._open_model = open_model

    def weights(self, checkpoint: str | int | None = None) -> tuple[Mapping[str, np.ndarray], str]:
        own, description = super().weights(checkpoint)
        link = self.record().get("base")
        if not link and not any(map(adapters.is_adapter, own)):
            return own, description
        return _Merged(own, self.base_weights() if link else {}), description

    def base_weights(self) -> Mapping[str, np.ndarray]:
        """Returns the source's weights that the run loaded unchanged, as it held them. Each is read on demand.

        Raises:
            UserError: If the source is missing, or is not what it was.
        """
        link, record = self.record()["base"], self.file("run.json")
        needs = f"{self.path} holds only what it changed of {link['name']}"
        advice = f'Put the source back as it was, or if it has moved, correct its name under "base" in {record}.'
        try:
            source = self._open_model(link["name"])
            digest = source.pin(link["checkpoint"])["digest"]
        except UserError as error:
            raise UserError(f"{needs}, which cannot be opened: {error}\n{advice}") from error
        if digest != link["digest"]:
            raise UserError(f"{needs}, whose weights have been altered since. {advice}")
        return _Inherited(source.weights(link["checkpoint"])[0], link["weights"], link["bfloat16"])


class _OnDemand(Mapping[str, np.ndarray]):
    _names: dict[str, Any]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Inherited(_OnDemand):
    def __init__(self, source: Mapping[str, np.ndarray], names: Collection[str], rounded: Collection[str]) -> None:
        self._source, self._names, self._rounded = source, dict.fromkeys(names), set(rounded)

    def __getitem__(self, name: str) -> np.ndarray:
        array = self._source[name]
        return array.astype(ml_dtypes.bfloat16).astype(np.float32) if name in self._rounded else array


class _Merged(_OnDemand):
    def __init__(self, own: Mapping[str, np.ndarray], base: Mapping[str, np.ndarray]) -> None:
        self._own, self._base = own, base
        self._names = dict.fromkeys(name for name in (*base, *own) if not adapters.is_adapter(name))

    def __getitem__(self, name: str) -> np.ndarray:
        return adapters.merged(name, (self._own if name in self._own else self._base)[name], self._own)
