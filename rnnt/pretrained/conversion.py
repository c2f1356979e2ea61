"""Another toolkit's tensors as our weights, each converted when it is looked up."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rnnt.errors import UserError
from rnnt.pretrained.layout import Tensors

Shapes = Mapping[str, tuple[int, ...]]


class Rule(NamedTuple):
    """How one of our weights follows from theirs."""

    sources: Shapes
    """Their tensors, with the shape that the model's settings imply for each"""
    convert: Callable[..., np.ndarray]
    """From those tensors, in that order, to our weight. It only picks, scales and shifts the last one's numbers."""


class ConvertedWeights(Mapping[str, np.ndarray]):
    """Our weights by name. It keeps none of them, so a model is never in memory twice.

    Args:
        name: What messages call the model.
        tensors: Theirs.
        rules: One for each of our weights.
        unused: Their tensors that no output depends on. They may be absent.

    Raises:
        UserError: If a tensor is missing, left over, or of another shape than the settings imply.
    """

    def __init__(self, name: str, tensors: Tensors, rules: Mapping[str, Rule], unused: set[str]) -> None:
        self._name, self._tensors, self._rules = name, tensors, rules
        wanted = {source: shape for rule in rules.values() for source, shape in rule.sources.items()}
        faults = [f"{source} is missing" for source in wanted if source not in tensors.shapes]
        for source, shape in tensors.shapes.items():
            if source not in wanted and source not in unused:
                faults.append(f"{source} is left over")
            elif shape != wanted.get(source, shape):
                faults.append(f"{source} has the shape {shape}, not {wanted[source]}")
        if faults:
            more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise UserError(
                f"The weights of {name} do not fit its config.json: {'; '.join(faults[:3])}{more}. "
                "Take both from the same model and revision."
            )

    def __getitem__(self, name: str) -> np.ndarray:
        rule = self._rules[name]
        return np.asarray(rule.convert(*map(self._tensors.read, rule.sources)), np.float32)

    def written_back(
        self, ours: Mapping[str, np.ndarray], rules: Mapping[str, Rule]
    ) -> tuple[dict[str, np.ndarray], int]:
        """Returns their tensors as they must be to give the weights `ours`, and how many of them had to change.

        Args:
            rules: Those of the model that `ours` make, whose vocabulary may have another size.

        Raises:
            UserError: If a weight has changed that none of their tensors holds.
        """
        tensors, changed = {name: self._tensors.read_as_stored(name) for name in self._tensors.shapes}, set()
        for name, rule in rules.items():  # A rule comes after those that change its other sources.
            tensors |= {
                key: np.zeros(shape, np.float32) for key, shape in rule.sources.items() if tensors[key].shape != shape
            }
            sources = [tensors[source].astype(np.float32, copy=False) for source in rule.sources]
            wanted, present = ours[name], np.asarray(rule.convert(*sources), np.float32)
            if np.array_equal(wanted, present):
                continue
            if not sources:
                raise UserError(
                    f"{self._name} has no place for the changed {name.partition('/')[2]}. "
                    "Fine-tune with it among FineTuning.frozen, or choose another --format."
                )
            *_, target = rule.sources
            places, scale = _picks(rule)
            np.put(sources[-1], places, sources[-1].take(places) + (wanted.astype(np.float64) - present) / scale)
            tensors[target] = sources[-1]
            changed.add(target)
        return tensors, len(changed)

    def __contains__(self, name: object) -> bool:
        return name in self._rules

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)


def _picks(rule: Rule) -> tuple[np.ndarray, float]:
    """For each number of a rule's result, its flat place in the last source; and the factor between the two."""
    *others, zeros = map(np.zeros, rule.sources.values())
    probes = zeros, zeros + 1, np.arange(zeros.size, dtype=float).reshape(zeros.shape)
    shift, ones, counted = (rule.convert(*others, probe) for probe in probes)
    scale = float(ones.flat[0] - shift.flat[0])
    return np.rint((counted - shift) / scale).astype(np.int64), scale
