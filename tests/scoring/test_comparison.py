"""`rnnt compare`, on files as `rnnt evaluate --output` writes them."""

import itertools
import json
import math
import subprocess
import sys

import numpy as np
import pytest

from rnnt import compare
from rnnt.scoring.comparison import utterance_row
from rnnt.scoring.wer import Scored
from tests import support

SAID = "a b c d"


def rows(errors, speakers=(), normalization="model"):
    """Utterances of four words, each with so many of them deleted."""
    return [
        utterance_row(Scored(f"u{number}", speaker, SAID, " ".join(SAID.split()[count:]), 1.0), normalization)
        for number, (count, speaker) in enumerate(itertools.zip_longest(errors, speakers))
    ]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rnnt.cli.command._log_to_stderr", lambda verbosity: None)

    def run(a, b, *flags, code=0):
        for name, content in (("a.jsonl", a), ("b.jsonl", b)):
            (tmp_path / name).write_text(content) if isinstance(content, str) else support.write_rows(
                tmp_path / name, content
            )
        assert compare.main(["a.jsonl", "b.jsonl", *flags]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in flags else out

    return run


def test_the_interval_and_p_are_those_of_the_paired_differences(run):
    rng = np.random.default_rng(1)
    a = rng.integers(1, 4, 1000)
    b = a + rng.choice([-1, 0, 1], 1000, p=[0.11, 0.8, 0.09])
    found = run(rows(a), rows(b), "--json")
    mean, error = np.mean(b - a) / 4, np.std(b - a) / 4 / math.sqrt(1000)
    assert found["wer"] == pytest.approx([a.mean() / 4, b.mean() / 4]) and found["difference"] == pytest.approx(mean)
    assert found["interval"] == pytest.approx([mean - 1.96 * error, mean + 1.96 * error], abs=0.1 * error)
    assert found["p_value"] == pytest.approx(math.erfc(abs(mean) / error / math.sqrt(2)), abs=0.03)
    assert run(rows(a)[::-1], rows(b), "--json")["interval"] == found["interval"]


def test_a_gain_on_one_speaker_of_ten_may_be_chance(run):
    a, b, speakers = [2] * 200, [0] * 20 + [2] * 180, [f"s{number // 20}" for number in range(200)]
    by_speaker = run(rows(a, speakers), rows(b), "--json")
    # A set of ten speakers lacks the one with probability 0.9 ** 10, and has him up to thrice with 0.987.
    assert by_speaker["p_value"] == pytest.approx(2 * 0.9**10, abs=0.03) and by_speaker["interval"] == [-0.15, 0]
    assert (by_speaker["resampled"], by_speaker["blocks"]) == ("speakers", 10)
    assert "may be chance" in run(rows(a, speakers), rows(b, speakers))
    for unknown in ([], ["ann"] * 200):
        assert "p = 0.0002 (200 utterances resampled)\nB is better." in run(rows(a, unknown), rows(b, unknown))
    assert "B is worse." in run(rows(b), rows(a))


def test_few_speakers_get_no_verdict(run):
    printed = run(rows([2, 2, 2], ["ann", "bob"]), rows([1, 1, 1], ["ann", "bob"]))
    assert "(3 speakers resampled)\nWith so few speakers" in printed and "B is better" not in printed


def test_a_model_does_not_differ_from_itself(run):
    found = run(rows([0, 1, 2]), rows([0, 1, 2]), "--json")
    assert (found["interval"], found["p_value"], found["most_improved"], found["most_worsened"]) == ([0, 0], 1, [], [])


def test_the_utterances_that_changed_most(run):
    a, b = rows([1, 4, 2, 0, 3]), rows([0, 1, 2, 2, 1])
    found = run(a, b, "--json", "--show=2")
    assert [[row["id"] for row in found[key]] for key in ("most_improved", "most_worsened")] == [["u1", "u4"], ["u3"]]
    assert (found["improved"], found["worsened"], found["errors"], found["words"]) == (3, 1, [10, 6], 20)
    assert (
        "Most worsened:\n  u3: errors 0 -> 2\n    reference: a b c d\n    A:         a b c d\n    B:         c d"
        in run(a, b)
    )


def test_a_file_of_the_first_release_compares_with_a_pretrained_models(run):
    old = [{key: value for key, value in row.items() if key != "normalization"} for row in rows([1, 2])]
    assert run(old, rows([0, 1], normalization="basic"), "--json")["wer"] == [3 / 8, 1 / 8]


ONE = rows([1])[0]


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (rows([1, 1, 1]), "a.jsonl lacks 2 of the 3 in b.jsonl, such as 'u1'"),
        ([ONE | {"id": "other"}], "b.jsonl lacks 1 of the 1 in a.jsonl"),
        ([ONE | {"normalization": "english"}], "line 1 with --normalize=english"),
        ([ONE | {"normalization": "model", "hypothesis": "A, b."}], "normalised differently"),
        ([ONE | {"normalization": "basic", "reference": "a b"}], "has two references"),
        ([ONE, ONE], "line 2: the id 'u0' is also at"),
        ([{"audio_filepath": "a.wav", "text": "a"}], 'line 1: the row has no "reference"'),
        ([ONE | {"hypothesis": None}], 'no "hypothesis"'),
        (json.dumps(ONE)[:30], "line 1: this is not valid JSON"),
        ("", "b.jsonl is empty"),
    ],
)
def test_what_cannot_be_compared_is_refused(run, b, message):
    assert message in run(rows([1], normalization="basic"), b, code=2)


def test_it_needs_no_tensorflow(tmp_path):
    path = str(support.write_rows(tmp_path / "a.jsonl", rows([1])))
    code = f"import sys, rnnt.compare; sys.exit(rnnt.compare.main({[path, path]}) or 'tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=support.ROOT)
