"""A bonus for chosen words and phrases, paid token by token so that they survive in the beam."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.data.lines import lines_of_named_file
from rnnt.data.tokenizers import UNKNOWN, WORD_START, Tokenizer
from rnnt.decoding.fusion.trie import ROOT, Transitions, Trie
from rnnt.errors import UserError
from rnnt.structs import BLANK

Hotwords = str | os.PathLike[str] | Sequence[str]
"""The path of a file with a phrase on each line, or the phrases themselves."""

_UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class _Spelling(NamedTuple):
    tokens: tuple[int, ...]
    ends_word: bool
    """Whether it counts only before a word's start or the text's end."""


class HotwordScorer:
    """Scores a text with `weight` for each token of each phrase in it. What a partial match got is taken back.

    Phrases match whole words: "cat" earns nothing in "cats". In scripts written without spaces they match anywhere.
    A phrase earns nothing straight after itself, or search would repeat it wherever the bonus outweighs the model.

    Args:
        hotwords: The path of a file with a phrase on each line, or a list of phrases.
        tokenizer: The model's, which spells them.
        normalizer: Brings a phrase to the form of the model's transcripts.
        weight: The bonus for each token, in natural log-probability.

    Raises:
        UserError: If the file cannot be read, there is no phrase, or one has a character that has no token.
    """

    start = ROOT

    def __init__(
        self, hotwords: Hotwords, tokenizer: Tokenizer, normalizer: Callable[[str], str], weight: float = 1.0
    ) -> None:
        pieces = tokenizer.pieces
        phrases = read_hotwords(hotwords, tokenizer, normalizer)
        spellings = sorted({spelling for phrase in phrases for spelling in _spellings(phrase, tokenizer)})
        trie, ends = _build_trie([s.tokens * times for times in (1, 2) for s in spellings], len(pieces))
        once, twice = np.split(ends, 2)
        lengths, ends_word = np.array([(len(s.tokens), s.ends_word) for s in spellings]).T
        matched, earned = _matched_tokens(trie, once, lengths), np.zeros((2, len(trie)))
        earned[ends_word, once] += lengths
        earned[ends_word, twice] -= lengths
        anywhere, at_boundary = map(trie.sum_over_suffixes, earned)
        self._entering, self._leaving, self._at_boundary = (
            tf.constant(weight * table, tf.float32) for table in (matched, anywhere - matched, at_boundary)
        )
        boundaries = [token == BLANK or piece.startswith(WORD_START) for token, piece in enumerate(pieces)]
        self._boundaries = tf.constant(np.array(boundaries, np.float32))
        self._transitions = Transitions(trie)

    def expand(self, states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """From [N] states to the [N, V] score of each next token and the state after it, as `Scorer` asks."""
        after = self._transitions(states)
        leaving, at_boundary = (tf.gather(table, states)[:, None] for table in (self._leaving, self._at_boundary))
        return leaving + at_boundary * self._boundaries + tf.gather(self._entering, after), after


def read_hotwords(hotwords: Hotwords, tokenizer: Tokenizer, normalizer: Callable[[str], str]) -> list[str]:
    """The normalised phrases. One that the model could never write is refused."""
    if isinstance(hotwords, str | os.PathLike):
        source = os.fspath(hotwords)
        given = {f"{source}, line {number}": line for number, line in lines_of_named_file(source)}
    else:
        source, given = "The list of hotwords", {f"hotwords[{i}]": phrase for i, phrase in enumerate(hotwords)}
    if not given:
        raise UserError(f"{source} is empty. Give at least one phrase, or leave the hotwords out.")
    pieces = tokenizer.pieces
    for origin, text in given.items():
        if not isinstance(text, str) or not (phrase := normalizer(text)):
            raise UserError(f"{origin}: {text!r} holds no word once it is normalised. Remove it.")
        if UNKNOWN in (pieces[token] for token in tokenizer.encode(phrase)):
            strange = "".join(sorted(set(phrase) - set(pieces) - {" "}))
            raise UserError(
                f"{origin}: the model cannot write {text!r}, since it has no token for {strange!r}. "
                "Spell it as the training transcripts would."
            )
    return [normalizer(text) for text in given.values()]


def _spellings(phrase: str, tokenizer: Tokenizer) -> Iterable[_Spelling]:
    pieces, ends_word = tokenizer.pieces, not _is_unspaced(phrase[-1])
    first, *rest = tokenizer.encode(phrase)
    if not _is_unspaced(phrase[0]):
        return [_Spelling((first, *rest), ends_word)]
    # The tokenizer marks the phrase as a word's start, which within a sentence it is not.
    if not (bare := pieces[first].removeprefix(WORD_START)):
        return [_Spelling(tuple(rest), ends_word)]
    inside = [pieces.index(part) for part in ([bare] if bare in pieces else bare)]
    return [_Spelling((first, *rest), ends_word), _Spelling((*inside, *rest), ends_word)]


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


def _build_trie(sequences: Sequence[Sequence[int]], vocabulary: int) -> tuple[Trie, np.ndarray]:
    """The trie, and the last node of each sequence."""
    trie, lengths = Trie(vocabulary), np.array([len(sequence) for sequence in sequences])
    nodes = trie.find(np.array([sequence[:1] for sequence in sequences]))
    for position in range(1, lengths.max()):
        tokens = np.array([sequence[position] for sequence in sequences if len(sequence) > position])
        nodes[lengths > position] = trie.grow(nodes[lengths > position], tokens)
    return trie, nodes


def _matched_tokens(trie: Trie, ends: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each node, its length if it lies on the way to one of `ends`, whose `lengths` are given, and else 0."""
    matched, parents = np.zeros(len(trie)), trie.parents
    while ends.size:
        matched[ends] = lengths
        ends, lengths = parents[ends[lengths > 1]], lengths[lengths > 1] - 1
    return matched
