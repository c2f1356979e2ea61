"""A folder of checkpoints: named arrays in TensorFlow's tensor-bundle format.

Step N is `step-N.index` and `step-N.data-*`, in which every array has a checksum, and the marker `step-N.json`.
The marker is written last and removed first, so a checkpoint without one does not exist.
"""

import collections
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rnnt.errors import Failure, UserError
from rnnt.fine_tuning import adapters
from rnnt.runs.bundle import Arrays, DamagedBundle, read_bundle, write_bundle
from rnnt.system import files

_log = logging.getLogger(__name__)

_FILE = re.compile(r"step-(\d+)[._](.*)")


class DamagedCheckpoint(UserError):
    """A checkpoint's files are missing, cut short or altered."""


class Checkpoints:
    """Saves, ranks, prunes and reads the checkpoints in `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """The committed checkpoints, oldest first."""
        return sorted(step for step, suffix, _ in self._files() if suffix == "json")

    def save(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Writes a checkpoint of named arrays. If that fails it raises a `Failure`, and leaves none for this step."""
        prefix = self._prefix(step)
        try:
            files.make_dirs(self.folder)
            self._remove(step)
            with files.staging(self.folder) as local:
                write_bundle(os.path.join(local, os.path.basename(prefix)), arrays)
            for path in self._paths(step):
                files.sync(path)
            self.annotate(step, {})
        except OSError as error:
            self._remove(step)
            raise Failure(
                f"Could not save {prefix}: {error}\n"
                "Earlier checkpoints are whole. Free some space, and run the same command again."
            ) from error

    def annotate(self, step: int, score: Mapping[str, Any]) -> None:
        """Records a checkpoint's scores, the fingerprint of the `data` behind them, and the `metric` that ranks it."""
        files.write(f"{self._prefix(step)}.json", json.dumps({"step": step, **score}))

    def marker(self, step: int) -> dict[str, Any]:
        """What `annotate` recorded; nothing if that cannot be read."""
        try:
            return files.read_json(f"{self._prefix(step)}.json")
        except (FileNotFoundError, ValueError):
            return {}

    def is_scored(self, step: int) -> bool:
        return "wer" in self.marker(step)

    def ranking(self) -> list[int]:
        """The evaluated checkpoints, best first by the newest one's metric. Only scores on its data compete."""
        scored = {step: marker for step in self.steps() if "wer" in (marker := self.marker(step))}
        newest = scored[max(scored)] if scored else {}
        rivals = [step for step, marker in scored.items() if marker["data"] == newest["data"]]
        metrics = newest.get("metric", "wer"), "loss"
        return sorted(rivals, key=lambda step: (*np.nan_to_num([scored[step][m] for m in metrics], nan=np.inf), -step))

    def prune(self, current: int, keep_last: int, keep_best: int) -> None:
        """Removes older checkpoints than `current`, and what a save that was cut off left behind."""
        keep = {*[step for step in self.steps() if step <= current][-keep_last:], *self.ranking()[:keep_best]}
        for step in {step for step, _, _ in self._files() if step < current} - keep:
            self._remove(step)

    def read(self, step: int, wanted: Callable[[str], bool] = lambda name: True) -> Arrays:
        """Returns the arrays of a step whose names are `wanted`, or raises `DamagedCheckpoint`."""
        prefix = self._prefix(step)
        try:
            return read_bundle(prefix, wanted)
        except DamagedBundle as error:
            raise DamagedCheckpoint(f"The checkpoint {prefix} is damaged: {error}") from error

    def first_sound(self, steps: list[int], read: Callable[[int], Arrays]) -> tuple[int, Arrays]:
        """The first of `steps` that can be read, with a warning for each before it."""
        for step in steps:
            try:
                return step, read(step)
            except DamagedCheckpoint as error:
                _log.warning("%s\nTrying the next one.", error)
        raise DamagedCheckpoint(f"No checkpoint in {self.folder} can be read. Restore one from a copy, or start anew.")

    def choose(self, which: str | int | None = None) -> tuple[str, list[int]]:
        """Reads a `--checkpoint`.

        Returns:
            It as text, with the default filled in; and the steps to average, or else to try in turn.

        Raises:
            UserError: If there is no such checkpoint.
        """
        newest, ranking = self.steps()[::-1], self.ranking()
        if not newest:
            raise UserError(f"{self.folder} holds no checkpoint yet. Train until one is saved.")
        which = ("best" if ranking else "last") if which is None else str(which)
        kind, _, count = which.partition(":")
        steps = ranking if kind.endswith("best") else newest
        if not steps:
            raise UserError(
                f"No checkpoint in {self.folder} was evaluated, so none is the best. Use --checkpoint=last."
            )
        if which in ("best", "last") or (which.isdecimal() and int(which) in newest):
            return which, [int(which)] if which.isdecimal() else steps
        if kind in ("average", "average-best") and count.isdecimal() and 1 <= int(count) <= len(steps):
            return which, sorted(steps[: int(count)])
        raise UserError(
            f"--checkpoint={which} names nothing in {self.folder}, which holds steps {', '.join(map(str, newest))}. "
            "Give best, last, one of those steps, average:N or average-best:N."
        )

    def weights(self, which: str | int | None = None) -> tuple[Arrays, str]:
        """The stored weights for inference that `--checkpoint` names, and a description of them."""
        which, steps = self.choose(which)
        if ":" in which:
            return self._mean(steps), f"the mean of steps {', '.join(map(str, steps))}"
        step, arrays = self.first_sound(steps, self._inference_arrays)
        label = f"step {step}" + ("" if which.isdecimal() else f" ({which})")
        return _inference_weights(arrays), label + ", averaged weights" * _has_average(arrays)

    def pin(self, which: str | int | None = None) -> dict[str, Any]:
        """Returns a `checkpoint` that names the same weights even if training goes on, and their `digest`."""
        which, steps = self.choose(which)
        if ":" not in which:
            step = self.first_sound(steps, self._inference_arrays)[0]
            which, steps = str(step), [step]
        indexes = b"".join(files.read_bytes(f"{self._prefix(step)}.index") for step in steps)  # They hold checksums.
        return {"checkpoint": which, "digest": hashlib.sha256(indexes).hexdigest()}

    def _inference_arrays(self, step: int) -> Arrays:
        return self.read(step, lambda name: name.startswith(("weights/", "average/")))

    def _mean(self, steps: list[int]) -> Arrays:
        sums: dict[str, Any] = collections.defaultdict(float)
        factors: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        for step in steps:
            weights = _inference_weights(self._inference_arrays(step))
            if step != steps[0] and weights.keys() != sums.keys() | factors.keys():
                raise UserError(f"Steps {steps[0]} and {step} in {self.folder} trained other parts. Average fewer.")
            for name, array in weights.items():
                if adapters.is_adapter(name):
                    factors[name].append(array)
                else:
                    sums[name] += array.astype(np.float64)
        means = {name: (total / len(steps)).astype(weights[name].dtype) for name, total in sums.items()}
        return means | {name: adapters.mean_factor(name, each) for name, each in factors.items()}

    def _prefix(self, step: int) -> str:
        return os.path.join(self.folder, f"step-{step}")

    def _files(self) -> list[tuple[int, str, str]]:
        try:
            names = files.list_dir(self.folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [(int(match[1]), match[2], name) for name in names if (match := _FILE.fullmatch(name))]

    def _paths(self, step: int) -> list[str]:
        return [os.path.join(self.folder, name) for number, _, name in self._files() if number == step]

    def _remove(self, step: int) -> None:
        for path in sorted(self._paths(step), key=lambda path: not path.endswith(".json")):
            files.remove(path)


def _has_average(arrays: Arrays) -> bool:
    return any(name.startswith("average/") for name in arrays)


def _inference_weights(arrays: Arrays) -> Arrays:
    """Each weight's moving average where there is one, else the weight."""
    names = [name.removeprefix("weights/") for name in arrays if name.startswith("weights/")]
    return {name: arrays.get(f"average/{name}", arrays[f"weights/{name}"]) for name in names}
