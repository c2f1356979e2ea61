import hypothesis
import pytest
from hypothesis import strategies as st

from rnnt.data.text import TextNormalizer
from rnnt.data.tokenizers import SentencePieceTokenizer
from rnnt.decoding import HotwordScorer
from rnnt.errors import UserError
from tests.decoding import search_oracles as oracles

LETTERS = oracles.characters("abc")
WORDS = st.sampled_from(["a", "b", "ab", "aa"])


def scores(hotwords, text, tokenizer=LETTERS):
    scorer = HotwordScorer(hotwords, tokenizer, TextNormalizer(), weight=1.0)
    return oracles.running_scores(scorer, tokenizer.encode(text)).tolist()


@hypothesis.given(st.lists(st.lists(WORDS, min_size=1, max_size=3), min_size=1, max_size=5), st.lists(WORDS))
@hypothesis.example([["a", "a", "b"], ["a"], ["a", "b", "ab"], ["b"]], ["a", "a", "a", "b", "ab", "a", "a"])
def test_a_text_earns_the_tokens_of_each_occurrence_however_they_overlap(phrases, words):
    found = []
    for phrase in {tuple(phrase) for phrase in phrases}:
        starts = {i for i in range(len(words)) if tuple(words[i : i + len(phrase)]) == phrase}
        found += [phrase for start in starts if start - len(phrase) not in starts]
    expected = sum(len(word) + 1 for phrase in found for word in phrase)
    assert scores([" ".join(phrase) for phrase in phrases], " ".join(words))[-1] == expected


def test_the_bonus_is_paid_as_a_match_grows_and_taken_back_when_it_fails():
    assert scores(["abc"], "abc") == [1, 2, 3, 4, 4]
    assert scores(["abc"], "aba") == [1, 2, 3, 0, 0]
    assert scores(["abc"], "ab") == [1, 2, 3, 0]
    assert scores(["abc"], "abca") == [1, 2, 3, 4, 0, 0]


def test_saying_a_phrase_again_and_again_earns_no_more():
    assert scores(["ab"], "ab ab ab") == [1, 2, 3] + [3] * 7
    assert scores(["ab"], "ab c ab")[-1] == 6


def test_a_phrase_in_a_script_without_spaces_matches_inside_a_sentence():
    assert scores(["北京"], "我去北京了", oracles.characters("我去北京了"))[-1] == 2
    pieces = SentencePieceTokenizer(vocab_size=10)
    pieces.train(["北京", "北京", "北京", "我去北京了"])
    assert [pieces.pieces[token] for token in pieces.encode("北京 去北京")] == ["▁北京", "▁", "去", "北", "京"]
    assert [scores(["北京"], text, pieces)[-1] for text in ("北京了", "我去北京了", "我去北了")] == [1, 2, 0]


def test_a_file_is_normalised_like_the_transcripts(tmp_path):
    (tmp_path / "words").write_text("\ufeffAb, C!\r\n\n  b\n")
    assert scores(tmp_path / "words", "ab c b")[-1] == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\n\ncaz 3", "words, line 3: .* no token for '3z'"),
        (b"a\n?!", "words, line 2: '.!' holds no word"),
        (b"a\nb\xe9", "words, line 2: the byte 0xE9 is not UTF-8"),
        (b"\n", "words is empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, message, tmp_path):
    (tmp_path / "words").write_bytes(content)
    with pytest.raises(UserError, match=message):
        scores(str(tmp_path / "words"), "a")
