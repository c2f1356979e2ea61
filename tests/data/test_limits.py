import gzip
import os

import numpy as np
import pytest

from rnnt.data import problems
from rnnt.data.audio import read_audio
from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from tests.data.corpora import write_audio, write_jsonl, write_lines


def test_line_length(tmp_path):
    with pytest.raises(UserError, match="line 1: the line is longer than the limit"):
        load_corpus(write_lines(tmp_path / "m.jsonl", ["{" * (problems.MAX_LINE_CHARACTERS + 1)]))


@pytest.mark.parametrize("start", ["", '{"text": '])
def test_json_nesting(tmp_path, start):
    with pytest.raises(UserError, match="nests deeper than the limit"):
        load_corpus(write_lines(tmp_path / "m.jsonl", [start + "[" * 100_000]))


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_the_nesting_limit_is_exact(tmp_path, form):
    def manifest(levels):
        row = '{"audio_filepath": "a.wav", "text": "", "more": [], "deep": ' + "[" * levels + "]" * levels + "}"
        return write_lines(tmp_path / "m.json", [form.format(row)])

    write_audio(tmp_path / "a.wav")
    assert len(load_corpus(manifest(63))) == 1
    with pytest.raises(UserError, match="line 1: the JSON nests deeper than the limit of 64"):
        load_corpus(manifest(64))


def test_brackets_in_strings_and_wide_rows_are_not_nesting(tmp_path):
    write_audio(tmp_path / "a.wav")
    row = {"audio_filepath": "a.wav", "text": "[" * 80, "words": [{"w": [1]}] * 200}
    assert load_corpus(write_jsonl(tmp_path / "m.jsonl", [row]))[0].text == "[" * 80


def test_decompressed_size(tmp_path):
    (tmp_path / "m.gz").write_bytes(gzip.compress(b"\n" * 4_000_000) * 50)
    with pytest.raises(UserError, match="decompresses to more than the limit"):
        load_corpus(tmp_path / "m.gz")


def test_a_cut_off_gzip_file_cannot_be_skipped(tmp_path):
    write_audio(tmp_path / "a.wav")
    path = write_jsonl(tmp_path / "m.jsonl.gz", [{"audio_filepath": "a.wav", "text": "x"}])
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(UserError, match="truncated or damaged gzip"):
        load_corpus(path, skip_bad=True)


def test_clip_length(tmp_path):
    path = write_audio(tmp_path / "a.flac", np.zeros(1000, np.int16))
    with pytest.raises(UserError, match="the limit is 12 hours"):
        load_corpus(write_jsonl(tmp_path / "m.jsonl", [{"audio_filepath": "a.flac", "duration": 5e4, "text": ""}]))
    content = bytearray(path.read_bytes())
    content[22] = 0x7F  # The top of the sample count in STREAMINFO: 37 hours.
    with pytest.raises(UserError, match="longer than the limit of 12 hours"):
        read_audio(bytes(content), 16000)


@pytest.mark.parametrize(("channels", "rate", "message"), [(65, 16000, "65 channels"), (1, 10, "rate of 10 Hz")])
def test_channels_and_sample_rate(tmp_path, channels, rate, message):
    with pytest.raises(UserError, match=message):
        read_audio(str(write_audio(tmp_path / "a.wav", np.zeros((100, channels)), rate)), 16000)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.wav")
    with pytest.raises(UserError, match="Not a regular file"):
        load_corpus(write_jsonl(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav", "text": ""}]))
