import contextlib
import gzip
import logging
import math

import hypothesis
import numpy as np
import pytest
import tensorflow as tf

from rnnt.data import lines
from rnnt.decoding import NgramScorer, trie
from rnnt.decoding.arpa import arpa_lines
from rnnt.errors import UserError
from tests.damage import damaged
from tests.decoding import search_oracles as oracles

PIECES = ["<blank>", "<unk>", "a", "b", "c", "d"]
ARPA = """A comment.
\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-2 <unk>
-99 <s> -0.5
-1 </s>
-0.3 a -0.2
-0.6 b

\\2-grams:
-0.1 <s> a
-0.4 a b
-0.7 </s> <s>
\\end\\
"""


def random_sections(rng, order):
    """A model pruned at random, so that many n-grams lack their suffix. It does not know "d"."""

    def weights(length):
        return round(-3 * rng.random(), 4), round(rng.normal(), 4) * (length < order)

    sections = [{(word,): weights(1) for word in ("<s>", "</s>", "<unk>", "a", "b", "c")}]
    for length in range(2, order + 1):
        contexts = [ngram for ngram in sections[-1] if ngram[-1] not in ("</s>", "<unk>")]
        longer = [(*context, word) for context in contexts for word in ("a", "b", "c", "</s>")]
        sections.append({ngram: weights(length) for ngram in longer if rng.random() < 0.7})
    return sections


@pytest.mark.parametrize(("order", "lost_histories"), [(1, 0), (2, 0), (3, 0), (5, 0), (3, 0.5), (5, 0.5), (4, 1)])
def test_scores_follow_the_definition_of_back_off(order, lost_histories, tmp_path, monkeypatch):
    monkeypatch.setattr(trie, "device_type", lambda: "GPU" if lost_histories == 0.5 else "CPU")
    rng = np.random.default_rng(order)
    sections = random_sections(rng, order)
    for section in sections[1:-1]:
        for ngram in [ngram for ngram in section if rng.random() < lost_histories]:
            del section[ngram]
    (tmp_path / "lm.gz").write_bytes(gzip.compress("".join(arpa_lines(sections)).encode()))
    scorer = NgramScorer(str(tmp_path / "lm.gz"), PIECES, weight=0.5)
    scorer.expand = tf.function(scorer.expand, autograph=False)
    table = {ngram: weights for section in sections for ngram, weights in section.items()}
    for length in range(20):
        tokens = rng.choice([1, 2, 3, 4, 5], length, p=[0.05, 0.3, 0.3, 0.3, 0.05]).tolist()
        expected = 0.5 * oracles.sentence_log_probability(table, [PIECES[token] for token in tokens])
        assert oracles.running_scores(scorer, tokens)[-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("end", "block"), [("\r\n", 1000), ("\r\n", 1), ("\r", 7), (" \n\n", 16)])
def test_a_file_with_spaces_any_line_ends_and_left_out_weights(end, block, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", block)
    (tmp_path / "lm").write_bytes(ARPA.replace("\n", end).encode())
    scores = oracles.running_scores(NgramScorer(str(tmp_path / "lm"), PIECES), [2, 2, 3, 4])
    np.testing.assert_allclose(scores / math.log(10), np.cumsum([-0.1, -0.2 - 0.3, -0.4, -2, -1]), atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-0.6 b", "-0.6 hello", "lm, line 11: 'hello' is not a token of this run"),
        ("-0.6 b", "0.6 b", "lm, line 11: expected one of the header's 5 1-grams"),
        ("-0.6 b", "-0.6 \udce9", "lm, line 11: the byte 0xE9 is not UTF-8"),
        ("-0.6 b", "nan b", "lm, line 11: expected one of"),
        ("-0.6 b", "-0.6 a", "lm, line 11: this n-gram is listed twice"),
        ("-0.4 a b", "-0.4 <s> a", "lm, line 15: this n-gram is listed twice"),
        ("-0.4 a b", "-0.4 a", "lm, line 15: expected one of the header's 3 2-grams"),
        ("1=5", "1=6", "lm, line 13: expected one of the header's 6 1-grams"),
        ("1=5", "1=4", r"lm, line 11: expected \\2-grams:"),
        ("-1 </s>", "-1 c", "lacks the 1-gram <s> or </s>"),
        ("\\end\\", "", "cut short"),
        ("\\data\\", "", "not an ARPA file"),
        ("A comment.", "mmap lm \udcff", "KenLM's binary form. Give the ARPA file"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(old, new, message, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", 60)
    (tmp_path / "lm").write_bytes(ARPA.replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=message):
        NgramScorer(str(tmp_path / "lm"), PIECES)


def test_a_file_is_parsed_once_until_it_changes_or_its_cache_is_damaged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("rnnt"), "handlers", [caplog.handler])
    monkeypatch.setattr("rnnt.decoding.ngram._SMALLEST_CACHED_BYTES", 0)
    (path := tmp_path / "lm").write_text(ARPA)

    def score(weight=1.0, pieces=PIECES):
        return oracles.running_scores(NgramScorer(str(path), pieces, weight), [3])[-1] / math.log(10)

    assert score() == pytest.approx(-2.1)
    with monkeypatch.context() as patched:
        patched.setattr("rnnt.decoding.ngram.read_arpa", None)
        assert score(0.5) == pytest.approx(-1.05)
    path.write_text(ARPA.replace("-0.6 b", "-0.75 b"))
    assert score() == pytest.approx(-2.25)
    (cache,) = (tmp_path / "rnnt/ngrams").iterdir()
    cache.write_bytes(cache.read_bytes().replace(np.float32(-0.75).tobytes(), bytes(4)))
    assert score() == pytest.approx(-2.25) and "computed again" in caplog.text
    assert score(pieces=["<blank>", "<unk>", "b", "a"]) == pytest.approx(-0.1 - 0.2 - 1)


def test_a_damaged_archive_and_a_missing_file_are_refused(tmp_path):
    (tmp_path / "cut").write_bytes(gzip.compress(ARPA.encode())[:-30])
    for name, message in {"cut": "truncated", "none": "no file"}.items():
        with pytest.raises(UserError, match=message):
            NgramScorer(str(tmp_path / name), PIECES)


@hypothesis.given(damaged(ARPA.replace("2=3", "2=3\nngram 3=1").replace("\\end", "\\3-grams:\n-1 b a a\n\\end")))
@hypothesis.settings(max_examples=200)
def test_any_bytes_give_finite_scores_or_a_user_error(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "any.arpa").write_bytes(content)
    with contextlib.suppress(UserError):
        assert np.isfinite(oracles.running_scores(NgramScorer(str(path), PIECES), [3, 2, 2])).all()
