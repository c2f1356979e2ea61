import hypothesis
import pytest
from hypothesis import strategies as st

from rnnt.data.text import split_words
from rnnt.scoring.wer import Scored, summarize


def test_errors_are_pooled_over_words_not_averaged_over_utterances():
    pairs = [("a b c d", "a x c"), ("e", "e"), ("", "oh")]
    scores = summarize([Scored("id", None, *pair, loss=float(i)) for i, pair in enumerate(pairs)])
    assert scores == {"loss": 1.0, "wer": 3 / 5, "cer": 5 / 8, "utterances": 3, "words": 5}


@pytest.mark.parametrize(
    ("reference", "hypothesis", "words", "wer", "cer"),
    [
        ("我们今天去北京", "我们明天去北京", 7, 1 / 7, 1 / 7),
        ("我们 今天 去 北京", "我们今天去北京", 7, 0, 0),
        ("用gpu算2024年", "用 cpu 算 2024 年", 5, 1 / 5, 1 / 10),
        ("「はい」、東京です。", "「はい」、東北です。", 6, 1 / 6, 1 / 10),
        ("ที่นี่ดี", "ที่นี้ดี", 3, 1 / 3, 1 / 8),
        ("བོད་སྐད་", "བོད་ཡིག་", 2, 1 / 2, 3 / 8),
        ("你好吗", "你⁇⁇", 3, 2 / 3, 2 / 3),
        ("안녕 세상", "안녕 세사", 2, 1 / 2, 1 / 5),
    ],
)
def test_scripts_without_spaces_are_scored_by_character(reference, hypothesis, words, wer, cer):
    scored = Scored("id", None, reference, hypothesis, 0.0)
    assert summarize([scored]) == {"loss": 0, "wer": wer, "cer": cer, "utterances": 1, "words": words}
    assert sum(ours != theirs for ours, theirs in scored.alignment) == round(wer * words)


@hypothesis.given(st.text("a1 你。「」ー-ี่ทབ་⁇\ufffd\u200d"))
@hypothesis.settings(max_examples=300)
def test_splitting_loses_no_character(text):
    assert "".join(split_words(text)) == text.replace(" ", "")
