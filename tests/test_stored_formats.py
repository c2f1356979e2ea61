"""What a release stored must open in every later one. Never renew these fixtures or their figures."""

import shutil
import tarfile
from pathlib import Path

import pytest

from rnnt import Recognizer, Runner
from rnnt.data.sources import load_corpus
from tests import support
from tests.inference import runs

VERSION_1 = Path(__file__).parent / "fixtures/v1"


@pytest.fixture
def version_1(tmp_path, monkeypatch):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_shards_of_version_1_hold_their_corpus(version_1):
    assert load_corpus("shards").fingerprint() == "b6016a1a823346f356e8c6211a5f9aaa"


@pytest.mark.slow
def test_a_run_of_version_1_scores_and_goes_on_as_it_did(version_1):
    runner = Runner.from_gin(overrides=["TRAIN_STEPS=4"], model_dir="run", devices="cpu")
    assert (runner.step, runner.evaluate()["loss"]) == (2, pytest.approx(9.504133, rel=1e-4))
    runner.train()
    losses = [row["loss"] for row in support.metrics("run")]
    assert losses == pytest.approx([10.722668, 13.429103, 12.893871, 10.563675], rel=1e-4)
    assert support.metrics("run", "eval")[-1]["loss"] == pytest.approx(9.363110, rel=1e-4)
    assert Recognizer.load("run", checkpoint=2).align("rnnt://demo/sample.wav", "One, one.").text == "one one"


@pytest.mark.parametrize("format", ["saved_model", "tflite", "onnx"])
def test_an_export_of_version_1_transcribes_and_streams_as_it_did(format, tmp_path):
    with tarfile.open(VERSION_1 / "exports.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    recognizer = Recognizer.load(tmp_path / format)
    stream = recognizer.stream()
    stream.feed(runs.SPEECH)
    for result in (recognizer.transcribe(runs.CLIP), stream.finish()):
        assert result.text == "three one four one five"  # The model is too small to hear the last word.
        assert [word.start for word in result.words] == [0.32, 0.56, 0.88, 1.2, 1.52]
        assert result.words[-1].confidence == pytest.approx(0.674, abs=1e-3)
