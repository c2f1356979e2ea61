import math

import pytest
import sentencepiece

from rnnt.data.tokenizers import SentencePieceTokenizer
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.transcript import Timeline, WordSpan, assemble_words, split_unspaced, word_spans
from rnnt.inference import Transcript, Word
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


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("他说：「用GPU算」。 好", ["他", "说：", "「用", "GPU", "算」。", "好"]),
        ("ที่นี่ ดี ok", ["ที่", "นี่", "ดี", "ok"]),
    ],
)
def test_a_script_without_spaces_is_timed_by_character_and_keeps_its_text(text, expected):
    words = words_of(text, frames=list(range(len(text) + 1)))
    assert [word.word for word in words] == expected and Transcript.of(words).text == text
    assert [word.start for word in words] == [round(0.1 * (1 + text.index(word.lstrip("「"))), 1) for word in expected]


def test_characters_that_share_a_token_share_a_time_and_bytes_make_one_character(tmp_path):
    options = {"vocab_size": 266, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["我北京", "去北京", "北京北京"]), model_prefix=str(tmp_path / "m"), **options
    )
    tokenizer = SentencePieceTokenizer(model_file=str(tmp_path / "m.model"))
    tokenizer.train([])
    tokens = tokenizer.encode("我去北京玩了")
    assert [tokenizer.pieces[token] for token in tokens[-7:-4]] == ["北京", "<0xE7>", "<0x8E>"]
    assert [span.text for span in word_spans(tokenizer, tokens)][-3:] == ["北京", "玩", "了"]


def test_a_known_transcript_keeps_the_characters_that_the_vocabulary_lacks():
    tokenizer = characters("我去了")
    spans = split_unspaced(tokenizer, tokenizer.encode("我去京了"), WordSpan("我去京了", slice(0, 5)))
    assert [(span.text, span.labels.stop) for span in spans] == [("我", 2), ("去", 3), ("京", 4), ("了", 5)]
