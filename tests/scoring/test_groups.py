import pytest

from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from rnnt.scoring.report import describe_details, groups_of, make_report
from rnnt.scoring.wer import Scored
from tests import support


@pytest.fixture
def corpus(tmp_path):
    cells = ["ann,Welsh,7", "ann,,7", "bob,Welsh,12", ",Irish,12"]
    lines = [f"u{number},{support.DEMO}/m3.opus,{number},1,one,{rest}\n" for number, rest in enumerate(cells)]
    (tmp_path / "dev.csv").write_text("id,path,offset,duration,text,client_id,Accent,age\n" + "".join(lines))
    return load_corpus(tmp_path / "dev.csv", columns=None)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("accent", ["Welsh", "(none)", "Welsh", "Irish"]),
        ("age", ["7", "7", "12", "12"]),
        ("speaker", ["ann", "ann", "bob", "(none)"]),
        ("client_id", ["ann", "ann", "bob", "(none)"]),
    ],
)
def test_every_utterance_is_in_a_group(corpus, column, values):
    assert groups_of(corpus, column) == {f"u{number}": value for number, value in enumerate(values)}


@pytest.mark.parametrize(
    ("column", "hint"), [("acent", "Did you mean Accent"), ("room", "one of Accent, age, speaker")]
)
def test_a_column_that_no_row_has_is_refused(corpus, column, hint):
    with pytest.raises(UserError, match=hint):
        groups_of(corpus, column)


def test_the_report_pools_each_groups_errors_and_lists_the_worst_utterances(corpus):
    texts = [("a b c", "a b"), ("a", "a"), ("a b", "x\x1b y z"), ("a b " * 200, "a b " * 199)]
    results = [Scored(f"u{number}", None, *pair, 0.0) for number, pair in enumerate(texts)]
    report = make_report(results, 0.1, groups={"accent": groups_of(corpus, "accent")}, worst=9)
    rates = [(name, scores["wer"]) for name, scores in report["by"]["accent"].items()]
    assert rates == [("Welsh", 4 / 5), ("Irish", 2 / 400), ("(none)", 0)]
    assert [(row["id"], row["errors"], row["words"]) for row in report["worst"]] == [
        ("u2", 3, 2),
        ("u3", 2, 400),
        ("u0", 1, 3),
    ]
    lines = [" ".join(line.split()) for line in describe_details(report)]
    assert {"WER by accent:", "80.00% Welsh (5 words)", r"transcript: x\x1b y z"} <= set(lines)
    assert max(map(len, lines)) < 250
