"""Gives a new model the weights of a source."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np

from rnnt.errors import UserError
from rnnt.fine_tuning.meanings import Change
from rnnt.fine_tuning.parts import by_part, select, whole_parts, within
from rnnt.fine_tuning.vocabulary import TokenMap
from rnnt.module import named_weights
from rnnt.ops.pages import assign_large
from rnnt.system.parallel import thread_map

if TYPE_CHECKING:
    from rnnt.fine_tuning.settings import FineTuning

LOADING_THREADS = 2  # Each holds one weight twice.
_WITHOUT_TOKENS = ("frontend", "encoder")

Conversion = Callable[[np.ndarray], np.ndarray]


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
            f"{label}: {', '.join(whole_parts(sizes, among))} ({sum(sizes.values()):,} numbers)."
            if sizes
            else f"{label}: nothing."
            for label, sizes, among in fates
        ]


class LoadingPlan:
    """Decides which of an objective's weights come from a source, and how. Making it reads no weight.

    Args:
        settings: Choose the parts.
        objective: The new run's, with its model.
        arrays: The source's weights by name. They may be read on demand.
        changes: The differences between the two models that change a weight's meaning.
        tokens: From the source's vocabulary to the new one, if that is another.

    Attributes:
        weights: The objective's, by name.
        chosen: The names of those that are loaded.
        converted: For each of those that is changed on the way, the reason.

    Raises:
        UserError: If a part holds no weight that both have, or a chosen weight would not mean what it did.
    """

    def __init__(
        self,
        settings: "FineTuning",
        objective: keras.layers.Layer,
        arrays: Mapping[str, np.ndarray],
        changes: Sequence[Change] = (),
        tokens: TokenMap | None = None,
    ) -> None:
        self._source, self._arrays = settings.source, arrays
        self.weights = by_part(named_weights(objective))
        self._stored = by_part({name: name for name in arrays})
        shared = [name for name in self.weights if name in self._stored]
        parts = settings.parts
        if parts is None and settings.new_vocabulary and not (settings.carry_tokens and tokens):
            parts = _WITHOUT_TOKENS
        chosen = shared if parts is None else select("parts", parts, shared, f"both this model and {self._source}")
        fresh = set(select("fresh", settings.fresh, self.weights, "this model"))
        fresh |= {name for name in chosen for change in changes if change.remeasured and within(change.part, name)}
        self.chosen = [name for name in chosen if name not in fresh]
        self.converted: dict[str, str] = {}
        self._conversions: dict[str, list[Conversion]] = {name: [] for name in self.chosen}
        for change in changes:
            self._follow(change, settings.fresh)
        if tokens and not tokens.is_identity:
            for name, axis in tokens.axes(objective, self.weights).items():
                if name in self._conversions:
                    self._conversions[name].append(lambda array, axis=axis: tokens.convert(array, axis))  # type: ignore[misc]
                    self.converted[name] = "the vocabulary differs"

    def load(self) -> Transfer:
        """Assigns the chosen weights. Raises a `UserError` if one has another shape in the source."""
        for _ in thread_map(self._load_one, self.chosen, threads=LOADING_THREADS):
            pass
        sizes = {name: math.prod(weight.shape) for name, weight in self.weights.items()}
        unused = sorted(self._stored.keys() - self._conversions.keys())
        return Transfer(
            loaded={name: sizes[name] for name in self.chosen},
            new={name: size for name, size in sizes.items() if name not in self._conversions},
            left_out={name: self._arrays[self._stored[name]].size for name in unused},
        )

    def _follow(self, change: Change, fresh: Sequence[str]) -> None:
        for name in self.chosen:
            if not within(change.part, name):
                continue
            if change.convert is None:
                raise UserError(
                    f"{name} would not mean here what it means in {self._source}: {change.cause}. Undo that change, "
                    f'or let the part start anew with --gin.FineTuning.fresh="{[*fresh, change.part]}".'
                )
            self._conversions[name].append(change.convert)
            self.converted[name] = change.cause

    def _load_one(self, name: str) -> None:
        array, weight = self._arrays[self._stored[name]], self.weights[name]
        shape = array.shape
        for convert in self._conversions[name]:
            array = convert(array)
        if array.shape != tuple(weight.shape):
            raise UserError(
                f"{name} is {shape} in {self._source}, but {tuple(weight.shape)} here. Take the source's model with "
                "--gin_file=finetune.gin, or name the part in FineTuning.fresh to let it start anew."
            )
        assign_large(weight, array)
