"""Shallow fusion with a back-off n-gram model over the transducer's tokens."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from rnnt.data.tokenizers import UNKNOWN
from rnnt.decoding.fusion.arpa import END, NEVER, START, Ngrams, read_arpa
from rnnt.decoding.fusion.trie import Transitions, Trie
from rnnt.errors import UserError
from rnnt.structs import BLANK

_log = logging.getLogger(__name__)

# Ids of the words that are no tokens. In the trie, the blank is the start where it comes first, and else the end.
_START, _END = -1, -2


class NgramScorer:
    """Scores a text with `weight` times its natural log-probability, the end of the sentence included.

    Args:
        path: An ARPA file, perhaps gzipped. A token that it lacks gets the unigram of `<unk>`.
        pieces: The tokenizer's piece for each id.
        weight: Of the log-probabilities.

    Raises:
        UserError: If the file cannot be read, is malformed, or is a model over other tokens.
    """

    start = BLANK + 1

    def __init__(self, path: str, pieces: Sequence[str], weight: float = 1.0) -> None:
        ids = {piece: token for token, piece in enumerate(pieces) if token != BLANK} | {START: _START, END: _END}
        unigrams, *longer = read_arpa(path, ids)
        trie = Trie(len(pieces))
        levels = [np.zeros((2, 1)), _unigram_weights(path, unigrams, len(pieces), ids.get(UNKNOWN))]
        levels += [_add_level(path, trie, ngrams) for ngrams in _with_histories([*map(_reachable, longer)])]
        log_probs, backoffs = np.concatenate(levels, axis=1) * weight * math.log(10)
        # Backing off from a state to an n-gram's context costs the difference of their ways down to the root.
        to_root = trie.sum_over_suffixes(backoffs)
        self._leaving = tf.constant(to_root, tf.float32)
        entering = log_probs - to_root[trie.parents]
        while (unlisted := np.flatnonzero(np.isnan(entering))).size:  # These back off, as if they had no node.
            entering[unlisted] = entering[trie.suffixes[unlisted]]
        self._entering = tf.constant(entering, tf.float32)
        self._transitions = Transitions(trie)
        _log.info("Loaded a %d-gram model from %s, with weight %g.", len(longer) + 1, path, weight)

    def expand(self, states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """From [N] states to the [N, V] score of each next token and the state after it, as `Scorer` asks."""
        after = self._transitions(states)
        return tf.gather(self._leaving, states)[:, None] + tf.gather(self._entering, after), after


def _unigram_weights(path: str, unigrams: Ngrams, vocabulary: int, unknown: int | None) -> np.ndarray:
    """[2, V] each token's log-probability and back-off weight."""
    _refuse_repeats(path, unigrams.words[:, 0], unigrams.lines)
    weights = zip(unigrams.log_probs, unigrams.backoffs, strict=True)
    listed = dict(zip(unigrams.words[:, 0].tolist(), weights, strict=True))
    if _START not in listed or _END not in listed:
        raise UserError(f"{path} lacks the 1-gram {START} or {END}. Build the model with sentence boundaries.")
    listed[BLANK] = listed[_END][0], listed[_START][1]
    if unknown not in listed and (missing := len(set(range(vocabulary)) - listed.keys() - {unknown})):
        _log.warning("%s has no %s, so the %d tokens that it lacks are all but ruled out.", path, UNKNOWN, missing)
    return np.transpose([listed.get(token) or listed.get(unknown, (NEVER, 0.0)) for token in range(vocabulary)])


def _reachable(ngrams: Ngrams) -> Ngrams:
    """Without those that run across a sentence's boundary, which some toolkits write."""
    kept = (ngrams.words[:, 1:] != _START).all(1) & (ngrams.words[:, :-1] != _END).all(1)
    words = np.where(ngrams.words < 0, BLANK, ngrams.words)
    return Ngrams(*(column[kept] for column in ngrams._replace(words=words)))


def _with_histories(sections: list[Ngrams]) -> list[Ngrams]:
    """Adds each history that pruning removed, with NaN for its probability and a back-off weight of 1."""
    for order in reversed(range(len(sections) - 1)):
        listed, histories = sections[order], sections[order + 1].words[:, :-1]
        words = np.concatenate([listed.words, histories])
        # Rows compare much faster as strings of bytes.
        _, firsts = np.unique(words.view(f"V{words.shape[1] * words.itemsize}"), return_index=True)
        missing = words[firsts[firsts >= len(listed.words)]]
        added = Ngrams(missing, np.full(len(missing), np.nan), np.zeros(len(missing)), np.zeros(len(missing), np.int32))
        sections[order] = Ngrams(*(np.append(old, new, axis=0) for old, new in zip(listed, added, strict=True)))
    return sections


def _add_level(path: str, trie: Trie, ngrams: Ngrams) -> np.ndarray:
    """Adds N n-grams to the trie, and returns the [2, N] log-probabilities and back-off weights of the new nodes."""
    nodes = trie.grow(trie.find(ngrams.words[:, :-1]), ngrams.words[:, -1])
    _refuse_repeats(path, nodes, ngrams.lines)
    return np.stack([ngrams.log_probs, ngrams.backoffs])[:, np.argsort(nodes)]


def _refuse_repeats(path: str, keys: np.ndarray, lines: np.ndarray) -> None:
    if (repeats := np.delete(lines, np.unique(keys, return_index=True)[1])).size:
        raise UserError(f"{path}, line {repeats[0]}: this n-gram is listed twice. Remove one of the two.")
