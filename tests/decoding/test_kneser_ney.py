import gzip
import io

import numpy as np
import pytest

from rnnt.decoding.arpa import estimate, write_arpa
from tests.decoding.search_oracles import backed_off

WORDS = [f"w{i}" for i in range(40)]


def zipf_sentences(count):
    rng, shares = np.random.RandomState(0), 1 / np.arange(1, 41) ** 1.5
    return [rng.choice(WORDS, rng.randint(1, 8), p=shares / shares.sum()).tolist() for _ in range(count)]


def table_of(sentences, order, vocabulary):
    return {ngram: weights for section in estimate(sentences, order, vocabulary) for ngram, weights in section.items()}


@pytest.mark.parametrize(("count", "order"), [(1, 1), (1, 12), (60, 2), (60, 4)])
def test_probabilities_sum_to_one_after_every_context(count, order):
    table = table_of(zipf_sentences(count), order, [*WORDS, "unseen"])
    for context in [(), ("unseen", "w0"), *(ngram for ngram in table if len(ngram) < order)]:
        probabilities = [10 ** backed_off(table, context, word) for word in (*WORDS, "unseen", "<unk>", "</s>")]
        assert sum(probabilities) == pytest.approx(1) and min(probabilities) > 0


def test_the_weights_are_those_that_lmplz_gives():
    from_lmplz = {  # KenLM 0.3.0 on the same sentences: lmplz -o 3 --discount_fallback
        "<unk>": (-2.2357605, 0),
        "w0": (-0.8688549, -0.49575314),
        "w5": (-1.4719884, -0.2226605),
        "<s> w1": (-0.7549081, -0.33858097),
        "w0 w1": (-0.91462755, -0.46933502),
        "w1 </s>": (-0.71083593, 0),
        "<s> w0 w0": (-0.3257806, 0),
        "w0 w1 w0": (-0.5312435, 0),
        "w2 w0 </s>": (-0.43513975, 0),
    }
    table = table_of(zipf_sentences(150), 3, [])
    assert len(table) == 580
    np.testing.assert_allclose([table[tuple(ngram.split())] for ngram in from_lmplz], [*from_lmplz.values()], atol=1e-6)


@pytest.mark.parametrize("gzipped", [False, True])
def test_a_written_model_has_the_probabilities_worked_out_by_hand(gzipped):
    # Of the counts a: 2 and </s>: 1, the discounts take 1 and 0.5, which the four words share evenly.
    expected = {"a": (1 + 1.5 / 4) / 3, "</s>": (0.5 + 1.5 / 4) / 3, "b": 1.5 / 4 / 3, "<unk>": 1.5 / 4 / 3, "<s>": 0}
    file = io.BytesIO()
    assert write_arpa(file, [["a", "a"], []], 1, ["a", "b"], gzipped=gzipped) == 5
    content = gzip.decompress(file.getvalue()) if gzipped else file.getvalue()
    entries = [line.split("\t") for line in content.decode().splitlines() if "\t" in line]
    assert {word: 10 ** float(log_prob) for log_prob, word in entries} == pytest.approx(expected, abs=1e-5)
