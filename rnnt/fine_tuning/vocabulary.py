"""Carrying what a model has learnt about its tokens over to another vocabulary."""

from collections.abc import Mapping

import keras
import numpy as np

from rnnt.data.tokenizers import UNKNOWN, WORD_START, Tokenizer
from rnnt.fine_tuning.parts import within
from rnnt.models.layers.basic import Embedding, TokenLogits
from rnnt.module import layers_within
from rnnt.structs import BLANK


class TokenMap:
    """For each token of a new vocabulary, the old tokens that spell it.

    A token's weights start as the mean of those tokens'. A token that cannot be spelt gets the mean of all, so that it
    is neither likely nor out of reach.

    Attributes:
        is_identity: Whether the two vocabularies are the same.
    """

    def __init__(self, old: Tokenizer, new: Tokenizer) -> None:
        self._old_size, self._new_size, self.is_identity = old.size, new.size, old.pieces == new.pieces
        ids = {piece: token for token, piece in enumerate(old.pieces)}
        self._spellings = [[ids[piece]] if piece in ids else _spelling(piece, old) for piece in new.pieces]

    def axes(self, objective: keras.layers.Layer, weights: Mapping[str, keras.Variable]) -> dict[str, int]:
        """Finds the `weights` that have an entry for each token, and returns the axis of those entries by name."""
        axes: dict[int, int] = {}
        for layer in layers_within(objective):
            if isinstance(layer, Embedding | keras.layers.Embedding) and layer.weights[0].shape[0] == self._new_size:
                axes[id(layer.weights[0])] = 0
            elif isinstance(layer, TokenLogits):
                axes |= {id(layer.kernel): 1, id(layer.bias): 0}
        for name, weight in weights.items():
            if within("loss", name) and tuple(weight.shape[-1:]) == (self._new_size,):
                axes[id(weight)] = len(weight.shape) - 1
        return {name: axes[id(weight)] for name, weight in weights.items() if id(weight) in axes}

    def convert(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Rewrites a weight's entries for the old tokens. Those after them, such as TDT's durations, stay."""
        old = np.moveaxis(array, axis, 0)
        typical = old[BLANK + 1 : self._old_size].mean(0)
        new = np.stack([old[tokens].mean(0) if tokens else typical for tokens in self._spellings])
        return np.ascontiguousarray(np.moveaxis(np.concatenate([new, old[self._old_size :]]), 0, axis))


def _spelling(piece: str, tokenizer: Tokenizer) -> list[int]:
    tokens = tokenizer.encode(piece.replace(WORD_START, " ").strip())
    return [token for token in tokens if tokenizer.pieces[token] not in (UNKNOWN, WORD_START)]
