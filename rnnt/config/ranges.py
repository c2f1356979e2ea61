"""Annotations for a component's numeric settings. A config that binds a value outside the range is refused."""

import dataclasses
import math
from typing import Annotated


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers that a setting takes, as in `Annotated[float, Range(above=0, at_most=1)]`.

    Attributes:
        advice: A sentence for the error message.
    """

    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf
    advice: str = ""

    def __contains__(self, number: float) -> bool:
        return self.at_least <= number <= self.at_most and self.above < number < self.below

    def __str__(self) -> str:
        """What follows "a number" in a message, with a space before it."""
        if math.isfinite(self.at_least) and math.isfinite(self.at_most):
            return f" from {self.at_least:,} to {self.at_most:,}"
        bounds = {"of at least": self.at_least, "above": self.above, "up to": self.at_most, "below": self.below}
        return " and".join(f" {words} {bound:,}" for words, bound in bounds.items() if math.isfinite(bound))


Natural = Annotated[int, Range(at_least=0)]
Count = Annotated[int, Range(at_least=1)]
Size = Annotated[int, Range(at_least=1, at_most=100_000)]
"""A width, or a number of layers, heads or micro-batches."""
VocabularySize = Annotated[int, Range(at_least=1, at_most=10**8)]
NonNegative = Annotated[float, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]
BelowOne = Annotated[float, Range(at_least=0, below=1)]
"""A dropout rate, or the decay of a moving average."""
