"""Weights that keep their name and shape in another model, but not their meaning."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

Settings = Mapping[str, Mapping[str, str]]
"""For "frontend", "encoder" and "joiner": the text of each of its settings, and under "class" of its name."""

# A part, those of its settings that change what some weights stand for, and those weights.
_REFUSED = (
    ("encoder", ("heads", "positions"), "encoder/blocks/*/attention"),
    ("joiner", ("activation", "durations"), "joiner/to_logits"),
)
_CENTERED, _CAUSAL, _HAT = "@ConformerEncoder", "@StreamingConformerEncoder", "@HatJoiner"


class Change(NamedTuple):
    """A difference between a source and the model that is loaded from it.

    Attributes:
        part: The weights whose meaning it changes.
        cause: The difference, in words.
        convert: From the source's weight to one with the same effect here. Without it, loading is refused.
        remeasured: Whether the weights are statistics of the corpus, which are not loaded but measured again.
    """

    part: str
    cause: str
    convert: Callable[[np.ndarray], np.ndarray] | None = None
    remeasured: bool = False


def changed_meanings(source: Settings, here: Settings) -> list[Change]:
    """Lists what must not be loaded as it is."""

    def differences(part: str) -> dict[str, str]:
        shared = sorted(source[part].keys() & here[part].keys())
        return {
            name: f"the {part}'s {name} is {source[part][name]} there and {here[part][name]} here"
            for name in shared
            if source[part][name] != here[part][name]
        }

    changes = [
        Change(weights, cause)
        for part, names, weights in _REFUSED
        for name, cause in differences(part).items()
        if name in names
    ]
    if causes := ", and ".join(differences("frontend").values()):
        changes += [Change(f"frontend/{name}", causes, remeasured=True) for name in ("mean", "variance")]
    if (source["joiner"]["class"] == _HAT) != (here["joiner"]["class"] == _HAT):
        changes.append(Change("joiner/to_logits", differences("joiner")["class"]))
    shifts = {(_CENTERED, _CAUSAL): _made_causal, (_CAUSAL, _CENTERED): _made_centered}
    if shift := shifts.get((source["encoder"]["class"], here["encoder"]["class"])):
        changes.append(Change("encoder/blocks/*/depthwise/kernel", differences("encoder")["class"], shift))
    return changes


def _made_causal(kernel: np.ndarray) -> np.ndarray:
    """Moves the taps of [D, K] filters so that each keeps its lag. Those that read the future are lost."""
    future = (kernel.shape[1] - 1) // 2
    return np.pad(kernel, [(0, 0), (future, 0)])[:, : kernel.shape[1]]


def _made_centered(kernel: np.ndarray) -> np.ndarray:
    """The reverse. The taps that read furthest into the past are lost."""
    future = (kernel.shape[1] - 1) // 2
    return np.pad(kernel, [(0, 0), (0, future)])[:, future:]
