"""A small, fixed set of batch shapes, for XLA and TPUs, which compile once for each."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import gin
import numpy as np

from rnnt.errors import UserError

__all__ = ["StaticShapes"]


class Shape(NamedTuple):
    """The size of a padded batch: its utterances, its seconds of audio in each, and its tokens in each."""

    rows: int
    seconds: float
    labels: int


@gin.register
@dataclasses.dataclass
class StaticShapes:
    """Pads each batch to one of at most `count` shapes. The updates hold the same utterances as without it.

    Attributes:
        count: More shapes mean less padding, and more compilations.

    Raises:
        UserError: If `count` is below 1.
    """

    count: int = 8

    def __post_init__(self) -> None:
        if self.count < 1:
            raise UserError(f"StaticShapes.count is {self.count}; it must be at least 1.")

    def ladder(
        self, durations: np.ndarray, labels: np.ndarray, speeds: Sequence[float], budget: float, parts: int
    ) -> list[Shape]:
        """Shapes, by rising length, that fit each of the `parts` of any update of at most `budget` padded seconds.

        An update takes the first shape that is as long as its longest utterance. That utterance is longer than the
        shape before, which bounds the rows.

        Args:
            durations: [N] seconds of each utterance in the corpus.
            labels: [N] tokens in each transcript.
            speeds: The factors of speed perturbation.
            budget: The most padded seconds in one update.
            parts: The number of batches that an update is divided into.

        Returns:
            At most `count` shapes, spaced geometrically in seconds.
        """
        fastest = durations / max(speeds)
        edges = np.unique(np.geomspace(fastest.min(), durations.max() / min(speeds), self.count + 1)).tolist()
        return [
            Shape(
                rows=math.ceil(max(budget // shorter, 1) / parts),
                seconds=longer,
                labels=math.ceil(max(labels[fastest <= longer].max(), 1) / 8) * 8,
            )
            for shorter, longer in zip(edges, edges[1:] or edges, strict=False)
        ]
