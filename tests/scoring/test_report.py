import math

import hypothesis
import pytest
from hypothesis import strategies as st

from rnnt.scoring.comparison import utterance_row
from rnnt.scoring.report import bootstrap_interval, describe_details, make_report
from rnnt.scoring.wer import Alternative, Scored

RESULTS = [
    Scored("1", "ann", "the cat sat down", "the hat sat", 0.0, (Alternative("the cat sat", -2.0),)),
    Scored("2", "ann", "one cat is", "one hat is too", 0.0),
    Scored("3", "bob", "yes", "", 0.0),
    Scored("4", None, "all is well", "all is well", 0.0),
]
WORDS = st.lists(st.sampled_from(["a", "b", "cc"]), max_size=8)


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


@hypothesis.given(WORDS, WORDS)
def test_an_alignment_spells_both_texts_with_the_fewest_errors(said, heard):
    row = utterance_row(Scored("id", None, " ".join(said), " ".join(heard), 0.0))
    assert [[pair[side] for pair in row["alignment"] if pair[side]] for side in (0, 1)] == [said, heard]
    assert row["substitutions"] + row["deletions"] + row["insertions"] == row["errors"] == edit_distance(said, heard)
    assert row["insertions"] - row["deletions"] == len(heard) - len(said)


def test_the_report_of_a_small_set():
    report = make_report(RESULTS, 0.02)
    assert [report[kind] for kind in ("substitutions", "deletions", "insertions")] == [2, 2, 1]
    assert (report["wer"], report["oracle_wer"], report["empty_hypotheses"]) == (5 / 11, 4 / 11, 1 / 4)
    assert report["confusions"][0] == {"reference": "cat", "hypothesis": "hat", "count": 2}
    assert [(name, scores["wer"]) for name, scores in report["speakers"].items()] == [("bob", 1), ("ann", 4 / 7)]
    lines = [" ".join(line.split()) for line in describe_details(report)]
    assert {"2 cat -> hat", "1 (nothing) -> too", "57.14% ann (7 words)", "Real-time factor: 0.02"} <= set(lines)


def test_a_report_leaves_out_what_the_set_lacks():
    report = make_report(RESULTS[3:], 0.02)
    assert "oracle_wer" not in report and report["wer_interval"] == [0, 0] and len(list(describe_details(report))) == 5


def test_the_interval_is_the_binomial_one_over_utterances_not_over_words():
    results = [Scored("id", None, "a b c d", "" if i < 200 else "a b c d", 0.0) for i in range(1000)]
    margin = 1.96 * math.sqrt(0.2 * 0.8 / 1000)
    assert bootstrap_interval(results) == pytest.approx([0.2 - margin, 0.2 + margin], abs=0.002)
