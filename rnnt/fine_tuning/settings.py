"""Starting a run from another run's weights, and freezing parts of a model."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import gin
import keras
import numpy as np

from rnnt.errors import UserError
from rnnt.module import layers_within, named_weights

_WITHOUT_TOKENS = ("frontend", "encoder")


class Transfer(NamedTuple):
    """What became of each weight: its name, and how many numbers it holds."""

    loaded: dict[str, int]
    new: dict[str, int]
    left_out: dict[str, int]

    def describe(self) -> list[str]:
        """A line for each fate, which names the largest parts that share it."""
        here, there = self.loaded.keys() | self.new.keys(), self.loaded.keys() | self.left_out.keys()
        fates = ("Loaded", self.loaded, here | there), ("New", self.new, here), ("Left out", self.left_out, there)
        return [
            f"{label}: {', '.join(_whole_parts(sizes, among))} ({sum(sizes.values()):,} numbers)."
            if sizes
            else f"{label}: nothing."
            for label, sizes, among in fates
        ]


@gin.register
@dataclasses.dataclass
class FineTuning:
    """Which weights a new run takes from another, and which it leaves as they are.

    A part is the start of weights' names: "frontend", "encoder", "encoder/blocks/0", "predictor", "joiner", or the
    losses' own, "loss" and "ctc".

    Attributes:
        source: A run folder or a pretrained model, or None to start from scratch. It is read only until the first
            checkpoint.
        checkpoint: As `--checkpoint`.
        parts: To load. By default every weight that both runs have; with a new vocabulary, the front end and encoder.
        new_vocabulary: Trains a tokenizer on the new corpus, rather than keep the source's.
        frozen: Parts that training leaves alone, their batch statistics included.

    Raises:
        UserError: If there are settings for loading, but no `source`.
    """

    source: str | None = None
    checkpoint: str | int | None = None
    parts: Sequence[str] | None = None
    new_vocabulary: bool = False
    frozen: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.parts = [self.parts] if isinstance(self.parts, str) else self.parts
        self.frozen = [self.frozen] if isinstance(self.frozen, str) else self.frozen
        if self.source is None and (self.parts is not None or self.checkpoint is not None or self.new_vocabulary):
            raise UserError("FineTuning has settings for loading, but no run to load. Pass --gin.INIT_FROM=RUN.")

    def load(self, objective: keras.layers.Layer, arrays: Mapping[str, np.ndarray]) -> Transfer:
        """Gives the chosen parts of `objective` their values from the source's checkpoint.

        Args:
            objective: The new run's, with its model.
            arrays: The source's weights by name. Each is looked up once, so they may be read on demand.

        Raises:
            UserError: If `parts` names none that both have, or a chosen weight has another shape in the source.
        """
        weights = _by_part(named_weights(objective))
        stored = _by_part({name: name for name in arrays})
        shared = [name for name in weights if name in stored]
        parts = _WITHOUT_TOKENS if self.parts is None and self.new_vocabulary else self.parts
        chosen = shared if parts is None else _select("parts", parts, shared, f"both this model and {self.source}")
        for name in chosen:
            array = arrays[stored[name]]
            if array.shape != tuple(weights[name].shape):
                raise UserError(
                    f"{name} is {array.shape} in {self.source}, but {tuple(weights[name].shape)} here. Include the "
                    "source's config.gin, which `rnnt convert` writes for a pretrained model, or name FineTuning.parts "
                    "without it."
                )
            weights[name].assign(array)
        return Transfer(
            loaded={name: math.prod(weights[name].shape) for name in chosen},
            new={name: math.prod(weight.shape) for name, weight in weights.items() if name not in chosen},
            left_out={name: arrays[key].size for name, key in sorted(stored.items()) if name not in chosen},
        )

    def freeze(self, objective: keras.layers.Layer) -> None:
        """Makes the `frozen` parts untrainable. Raises a `UserError` if one is unknown, or nothing else is left."""
        weights = _by_part(named_weights(objective))
        frozen = {id(weights[name]) for name in _select("frozen", self.frozen, weights, "this model")}
        for weight in objective.weights:
            weight.trainable &= id(weight) not in frozen
        for layer in layers_within(objective):
            if layer.weights and all(id(weight) in frozen for weight in layer.weights):
                layer.trainable = False  # Which is what batch normalisation looks at.
        if not objective.trainable_weights:
            raise UserError("FineTuning.frozen leaves nothing to train. Name fewer parts.")


def _by_part(named: Mapping[str, object]) -> dict:
    return {name.removeprefix("model/"): value for name, value in named.items()}


def _within(part: str, name: str) -> bool:
    return f"{name}/".startswith(f"{part.rstrip('/')}/")


def _select(setting: str, parts: Sequence[str], names: Collection[str], where: str) -> list[str]:
    for part in parts:
        if not any(_within(part, name) for name in names):
            known = max(
                (start for name in names for start in _starts(name) if _within(start, part)), key=len, default=""
            )
            depth = known.count("/") + 1 if known else 0
            choices = dict.fromkeys(_starts(name)[depth] for name in names if name.startswith(f"{known}/".lstrip("/")))
            raise UserError(
                f"FineTuning.{setting} names {part!r}, which is not a part of {where}. "
                f"Choose from {', '.join(choices) or known}."
            )
    return [name for name in names if any(_within(part, name) for part in parts)]


def _starts(name: str) -> list[str]:
    """`a/b/c` to `a`, `a/b` and `a/b/c`."""
    steps = name.split("/")
    return ["/".join(steps[:count]) for count in range(1, len(steps) + 1)]


def _whole_parts(names: Collection[str], among: Collection[str]) -> list[str]:
    """The shortest starts of `names` under which nothing else of `among` lies."""
    mixed = {start for other in among if other not in names for start in _starts(other)}
    return list(dict.fromkeys(next(start for start in _starts(name) if start not in mixed) for name in names))
