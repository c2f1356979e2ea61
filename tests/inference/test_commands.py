"""The commands, called in this process."""

import json
import shutil

import pytest

from rnnt import align, transcribe
from rnnt.inference import render
from tests import support
from tests.inference.runs import CLIP, RATE, SPEECH

PCM = (SPEECH * 32768).astype("<i2").tobytes()


def test_a_bad_file_keeps_its_line_and_fails_the_command(call, run_of, recognizer_of):
    text = recognizer_of("conformer").transcribe(CLIP).text
    printed, logged = call(transcribe, "--model_dir", run_of("conformer"), CLIP, "gone.wav", "-", stdin=PCM, code=2)
    assert printed.splitlines() == [text, "", text]
    assert "gone.wav does not exist" in logged and "1 of 3 files" in logged


def test_subtitles_go_to_a_file_each(call, run_of, recognizer_of, tmp_path):
    flags = "--model_dir", run_of("conformer"), "--format=vtt", CLIP, shutil.copy(CLIP, tmp_path / "copy.wav")
    assert "--output_dir" in call(transcribe, *flags, code=2)[1]
    assert call(transcribe, *flags, "--output_dir", tmp_path / "out")[0] == ""
    expected = render(recognizer_of("conformer").transcribe(CLIP), "vtt")
    assert {path.name: path.read_text() for path in tmp_path.glob("out/*")} == dict.fromkeys(
        ["sample.vtt", "copy.vtt"], expected
    )


def test_streaming_files_and_pipes(call, run_of, recognizer_of):
    flags = "--model_dir", run_of("streaming"), "--stream", "--chunk_ms=120", "--format=json", "-", CLIP, "gone.wav"
    records = [json.loads(line) for line in call(transcribe, *flags, stdin=PCM, code=2)[0].splitlines()]
    text = recognizer_of("streaming", chunk_ms=120).transcribe(SPEECH, RATE).text
    assert records[0]["partial"] and "does not exist" in records[-1]["error"]
    assert [record["text"] for record in records[:-1] if "partial" not in record] == [text, text]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stream", "-"], "cannot stream"),
        (["-"], "stands for raw 16-bit PCM"),
        (["-", "-"], "only once"),
        (["--nbest=2", CLIP], "--format=json"),
        (["--sample_rate=8000", CLIP], "files state their own"),
    ],
)
def test_mistakes_are_explained(call, run_of, flags, message):
    printed, logged = call(transcribe, "--model_dir", run_of("conformer"), *flags, stdin=CLIP.read_bytes(), code=2)
    assert not printed and message in logged


def test_aligning_a_corpus(call, run_of, tmp_path):
    rows = [
        {"id": "good", "audio_filepath": str(CLIP), "text": "One, two"},
        {"id": "brief", "audio_filepath": str(CLIP), "text": "one", "offset": 1, "duration": 0.05},
    ]
    flags = "--model_dir", run_of("conformer"), "--data", support.write_rows(tmp_path / "rows.jsonl", rows)
    assert "rows.jsonl, line 2: The audio is silent or shorter" in call(align, *flags, code=2)[1]
    printed, logged = call(align, *flags, "--skip_bad", "--format=ctm")
    assert [line.split()[::4] for line in printed.splitlines()] == [["good", "one"], ["good", "two"]]
    assert "Skipping" in logged
