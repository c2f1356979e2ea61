import itertools

import pytest

from rnnt import prepare
from tests.data.corpora import write_audio, write_lines

WORDS = ["".join(letters) for letters in itertools.product("abcdefghij", repeat=3)]


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("t.csv", "/old/{}.wav,0,x", "does not exist"),
        ("t.csv", "My Clips/this is {} now.wav,0,x", "is not in"),
        ("t.csv", "{},0,x", "is not in"),
        ("t.csv", "a.wav,{},x", "must be a number"),
        ("t.csv", "an {} clip.wav,0,x", "is an empty file"),
        ("text", "{} x", "has no entry"),
    ],
)
def test_a_cause_of_a_thousand_rows_is_told_once_and_hides_no_other(tmp_path, capsys, name, row, cause):
    write_audio(tmp_path / "a.wav")
    rows = [row.format(word) for word in WORDS]
    for word in WORDS if "empty" in cause else ():
        (tmp_path / f"an {word} clip.wav").touch()
    if name == "text":
        write_lines(tmp_path / "wav.scp", ["a a.wav"])
    else:
        rows = ["path,start,text", *rows, "a.wav,0,"]
    assert prepare.main([f"--data={write_lines(tmp_path / name, rows)}"]) == 2
    message = capsys.readouterr().err
    assert message.count(cause) == 1 and "999 more rows" in message
    assert ("a has no line in" if name == "text" else "line 1002: the 'text' cell is empty") in message
