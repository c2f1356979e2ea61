import math

import pytest

from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.words import Timeline, assemble_words
from rnnt.inference import Word
from tests.decoding.search_oracles import characters


def words_of(text, frames=None, durations=None, timeline=None):
    tokenizer = characters(text.replace("⁇", ""))
    tokens = tokenizer.encode(text)
    zeros = [0] * len(tokens)
    hypothesis = Hypothesis(tokens, frames or zeros, [math.log(0.5)] * len(tokens), durations or zeros)
    return assemble_words(tokenizer, hypothesis, timeline or Timeline(0.1))


def test_tokens_become_words_with_times():
    words = words_of("go on", [2, 2, 4, 4, 8, 9], timeline=Timeline(0.04, start=10, end=10.38))
    assert words == [Word("go", 10.08, 10.2, 0.125), Word("on", 10.32, 10.38, 0.125)]


def test_a_word_ends_with_the_duration_of_its_last_token():
    words = words_of("go on", [0, 1, 2, 6, 6, 7], [1, 1, 4, 0, 1, 0])
    assert [(word.start, word.end) for word in words] == [(0.1, 0.6), (0.6, 0.8)]


def test_punctuation_that_is_emitted_in_a_pause_moves_no_time():
    words = words_of("a. ¿b", [0, 1, 20, 21, 22, 40], [1, 2, 1, 1, 4, 3])
    assert [(word.word, word.start, word.end) for word in words] == [("a.", 0.1, 0.3), ("¿b", 4.0, 4.3)]


@pytest.mark.parametrize(
    "expected",
    [["Oui ?", "Non !"], ["dit :", "« oui »", "et"], ["- a", "b - ...", "c"], ["5", "%", "&", "⁇", "b"], ["?"]],
)
def test_a_mark_that_stands_alone_joins_its_word(expected):
    assert [word.word for word in words_of(" ".join(expected))] == expected
