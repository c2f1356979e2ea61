"""A model that writes Chinese, through each path that makes words."""

import json
import shutil

import numpy as np
import pytest
from praatio import textgrid

from rnnt import Recognizer, align, transcribe
from tests.inference import runs


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = runs.write_run(tmp_path_factory.mktemp("chinese") / "run", runs.FAMILIES["streaming"])
    path = run / "tokenizer/characters.json"
    pieces = json.loads(path.read_text())
    path.write_text(json.dumps(pieces[:3] + list("零一二三四五六七八九十百千万亿")[: len(pieces) - 3]))
    return run


@pytest.fixture(scope="module")
def recognizer(run):
    return Recognizer.load(run, chunk_ms=160)


def test_a_stream_times_each_character_as_a_whole_recording_does(recognizer):
    whole, stream = recognizer.transcribe(runs.CLIP), recognizer.stream()
    texts = [stream.feed(block).text for block in np.array_split(runs.SPEECH, 20)]
    runs.assert_same(stream.finish(), whole)
    assert all(whole.text.startswith(text) for text in texts)
    assert [word.word for word in whole.words] == list(whole.text.replace(" ", ""))
    assert len(whole.words) > len(whole.text.split())


def test_alignment_times_each_character(recognizer):
    aligned = recognizer.align(runs.CLIP, "三一四，一五京 九。")
    assert aligned.text == "三一四一五京 九" and [word.word for word in aligned.words] == list("三一四一五京九")


def test_both_commands_write_a_textgrid_that_is_a_corpus(run, recognizer, tmp_path):
    clip = shutil.copy(runs.CLIP, tmp_path / "a.wav")
    flags = [f"--model_dir={run}", "--format=textgrid"]
    assert transcribe.main([*flags, "--chunk_ms=160", f"--output_dir={tmp_path}", str(clip)]) == 0
    grid = textgrid.openTextgrid(str(tmp_path / "a.TextGrid"), False, "error")
    words = [word.word for word in recognizer.transcribe(clip).words]
    assert [entry.label for entry in grid.getTier("words").entries] == words
    assert grid.maxTimestamp == pytest.approx(len(runs.SPEECH) / runs.RATE)
    assert align.main([*flags, f"--data={tmp_path}/a.TextGrid", f"--output_dir={tmp_path}/aligned"]) == 0
    (path,) = (tmp_path / "aligned").glob("*.TextGrid")
    assert [entry.label for entry in textgrid.openTextgrid(str(path), False).getTier("words").entries] == words
