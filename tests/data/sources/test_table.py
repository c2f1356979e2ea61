import csv

import pytest

from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from tests.data.corpora import faults, noise, write_audio, write_csv, write_lines

CLEAN = 'path,duration,text\na.wav,1.5,"Été, ""oui"""\nb.wav,1.5,007\n'
EXPECTED = [("a", 1.5, 'Été, "oui"'), ("b", 1.5, "007")]


@pytest.fixture
def table(tmp_path):
    for name in "abc":
        write_audio(tmp_path / f"{name}.wav", noise(24000))
    return tmp_path / "t.csv"


def read(path):
    return [(utterance.id, utterance.duration, utterance.text) for utterance in load_corpus(path)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", ",\n").encode(),
        CLEAN.replace("\n", "\n,,\n\n").encode(),
        CLEAN.replace("path,duration,text", " Path , DURATION,Sentence").encode(),
        CLEAN.replace(",1.5,", ", 0:01.5 , ").encode(),
        CLEAN.replace("1.5", '"1,5"').encode(),
        CLEAN.replace("b.wav", "\ufeffpath,duration,text\n# the second day\n.\\b.wav").encode(),
        f"sep=,\nMy recordings\n\n{CLEAN}\x1a".encode(),
    ],
)
def test_a_table_as_people_save_it(table, content):
    table.write_bytes(content)
    assert read(table) == EXPECTED


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", "\t;|")
def test_a_spreadsheets_quoting_is_undone(table, delimiter, quoting):
    rows = [("PATH", "DURATION", "TRANSCRIPT"), *((f"{name}.wav", *rest) for name, *rest in EXPECTED)]
    assert read(write_csv(table, rows, delimiter=delimiter, quoting=quoting)) == EXPECTED


@pytest.mark.parametrize("texts", [['"Open', "middle", 'shut"'], ['"Quoted"', "b", "c"]])
def test_quotes_that_no_csv_writer_made_are_text(table, texts):
    write_lines(table, ["path\ttext", *(f"{name}.wav\t{text}" for name, text in zip("abc", texts, strict=True))])
    assert list(load_corpus(table).texts()) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "line 2: the byte 0xC9 is not UTF-8"),
        (CLEAN.encode("utf-16-le"), "line 1: a NUL byte"),
        (b'path,text\na.wav,"open\nb.wav,middle\nc.wav,shut"\n', "line 2: a quote .* runs over the next row"),
        (b'path,text\na.wav,one\nb.wav,"open\n', "line 3: a quote"),
        (b"path,words\na.wav,one\n", r"line 1: none of the columns \(path, words\) is known to hold the text"),
        (b"path,text,Text\na.wav,one,two\n", "two columns are named"),
        (b"a.wav,anna,one\n", "line 1: no header"),
        (b"path,text\n", "lists no utterances"),
        (b"PK\x03\x04 and so on", "save the sheet as CSV"),
        (b"Dear reader\n", "does not begin any known format"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(table, content, message):
    table.write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_corpus(table, skip_bad=True)


def test_bad_rows_keep_their_line_numbers(table):
    rows = ['a.wav,"two\nlines",x', "b.wav,stray, comma,x", "b.wav,stray, comma,", "c.wav,,x", "c.wav", ",total,"]
    kinds = ["malformed row", "malformed row", "missing text", "missing text", "missing audio"]
    expected = [(f"t.csv, line {number}", kind) for number, kind in enumerate(kinds, start=4)]
    assert faults(write_lines(table, ["path,text,speaker", *rows])) == expected


def test_start_and_end_make_a_segment(table):
    write_lines(table, ["file\tstart\tend\ttext", "a.wav\t0,5\t1,25\tone", "a.wav\t1,250\t1.5\ttwo"])
    (utterance,) = load_corpus(table, skip_bad=True)
    assert (utterance.offset, utterance.duration) == (0.5, 0.75)
    with pytest.raises(UserError, match="line 3: the time 1,250 is ambiguous"):
        load_corpus(table)
