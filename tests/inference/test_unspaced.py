"""A model that writes Chinese, through each path that makes words."""

import json

import numpy as np
import pytest

from rnnt import Recognizer
from tests.inference import runs


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    run = runs.write_run(tmp_path_factory.mktemp("chinese") / "run", runs.FAMILIES["streaming"])
    path = run / "tokenizer/characters.json"
    pieces = json.loads(path.read_text())
    path.write_text(json.dumps(pieces[:3] + list("零一二三四五六七八九十百千万亿")[: len(pieces) - 3]))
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
