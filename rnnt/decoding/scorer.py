"""What a search adds to the model's scores, such as a language model and hotwords."""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf


class Scorer(Protocol):
    """A score on token sequences that a search adds to the model's: an automaton with numbered states."""

    @property
    def start(self) -> int:
        """The state of an empty text."""

    def expand(self, states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Scores every token that could come next.

        Args:
            states: [N] int32, one for each hypothesis.

        Returns:
            The [N, V] float32 score of each next token, and the [N, V] int32 state after it. The blank's column holds
            the score for ending the text here.
        """


def start_states(scorers: Sequence[Scorer], count: tf.Tensor | int) -> tuple[tf.Tensor, ...]:
    """Returns each scorer's [count] int64 states of an empty text."""
    return tuple(tf.fill([count], tf.constant(scorer.start, tf.int64)) for scorer in scorers)


def expand_all(
    scorers: Sequence[Scorer], states: Sequence[tf.Tensor]
) -> tuple[tuple[tf.Tensor, ...], tuple[tf.Tensor, ...]]:
    """From each scorer's [N] int64 states to its [N, V] scores, and its [N, V] int32 states after each token."""
    expanded = [scorer.expand(tf.cast(state, tf.int32)) for scorer, state in zip(scorers, states, strict=True)]
    return tuple(scores for scores, _ in expanded), tuple(after for _, after in expanded)
