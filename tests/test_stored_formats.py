"""What a release stored must open in every later one. Never renew these fixtures or their figures.

The commit b27c356 wrote `fixtures/v1`, and 72a69a9 wrote `fixtures/v2` and measured its `expected.json`.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest

from rnnt import Recognizer, Runner
from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from rnnt.exports import runtimes
from tests import support
from tests.inference import runs
from tests.pretrained.models import FIXTURES

VERSION_1 = Path(__file__).parent / "fixtures/v1"
VERSION_2 = Path(__file__).parent / "fixtures/v2"
EXPECTED = json.loads((VERSION_2 / "expected.json").read_text())


def unpack(name, folder, version=VERSION_1):
    with tarfile.open(version / name) as archive:
        archive.extractall(folder, filter="data")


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
    assert losses[:2] == pytest.approx([10.722668, 13.429103], rel=1e-4)
    # That release drew other dropout masks. The batches, and the direction of the updates, are the same.
    assert losses[2:] == pytest.approx([12.893871, 10.563675], rel=0.05)
    assert support.metrics("run", "eval")[-1]["loss"] == pytest.approx(9.363110, abs=0.03)
    assert Recognizer.load("run", checkpoint=2).align("rnnt://demo/sample.wav", "One, one.").text == "one one"


@pytest.mark.parametrize("format", ["saved_model", "tflite", "onnx"])
def test_an_export_of_version_1_transcribes_and_streams_as_it_did(format, tmp_path):
    unpack("exports.tar.xz", tmp_path)
    recognizer = Recognizer.load(tmp_path / format)
    stream = recognizer.stream()
    stream.feed(runs.SPEECH)
    for result in (recognizer.transcribe(runs.CLIP), stream.finish()):
        assert result.text == "three one four one five"  # The model is too small to hear the last word.
        assert [word.start for word in result.words] == [0.32, 0.56, 0.88, 1.2, 1.52]
        assert result.words[-1].confidence == pytest.approx(0.674, abs=1e-3)
    if format == "onnx":
        assert recognizer.transcribe(runs.CLIP, hotwords=["four"]).text == result.text
        with pytest.raises(UserError, match="Export the run again"):
            recognizer.stream(hotwords=["four"])


def test_an_onnx_export_with_signed_bytes_runs_unsigned_and_close_to_its_float_form(tmp_path):
    unpack("exports.tar.xz", tmp_path)
    unpack("onnx_signed_int8.tar.xz", tmp_path)
    folders = tmp_path / "onnx", tmp_path / "onnx_signed_int8"
    inputs = {"token": np.arange(1, 13, dtype=np.int32), "state": np.zeros([12, 2], np.float32)}
    exact, rounded = (runtimes.runtime_of("onnx").load(str(x))("predictor")(**inputs)["predicted"] for x in folders)
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.02  # Signed, without VNNI: 0.086.
    with mock.patch.object(onnxruntime, "InferenceSession", wraps=onnxruntime.InferenceSession) as sessions:
        recognizer = Recognizer.load(folders[1])
        stream = recognizer.stream()
        stream.feed(runs.SPEECH)
        assert recognizer.transcribe(runs.CLIP).text == stream.finish().text == "three one four one five"
    # A CPU with VNNI is right either way, so look at what the runtime was given, the search's loops included.
    given = "".join(str(onnx.load_from_string(call.args[0])) for call in sessions.call_args_list)
    types = {int(code) for code in re.findall(r"data_type: (\d+)", given)}
    assert types & {onnx.TensorProto.INT8, onnx.TensorProto.UINT8} == {onnx.TensorProto.UINT8}


@pytest.fixture
def version_2(tmp_path, monkeypatch):
    unpack("stored.tar.xz", tmp_path, VERSION_2)
    shutil.copytree(FIXTURES / "tdt", tmp_path / "source")
    monkeypatch.chdir(tmp_path)


def assert_transcribes(folder, expected):
    result = Recognizer.load(folder).transcribe(runs.CLIP)
    assert result.text == expected["text"]
    assert [word.start for word in result.words] == expected["starts"]
    assert [word.confidence for word in result.words] == pytest.approx(expected["confidences"], abs=1e-3)


def test_shards_of_version_2_hold_their_corpus_and_its_columns(version_2):
    assert load_corpus("shards").fingerprint() == EXPECTED["shards"]
    assert [row.extras["accent"] for row in load_corpus("shards", columns=["accent"])] == ["a", "b", "a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "tuned"])
def test_a_run_of_version_2_scores_and_resumes_as_it_did(name, version_2):
    expected = EXPECTED[name]
    if name == "tuned":
        assert_transcribes(name, expected["transcript"])
    runner = Runner.from_gin(overrides=["TRAIN_STEPS=4"], model_dir=name, devices="cpu")
    assert runner.step == 2
    assert runner.evaluate()["loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    runner.train()
    assert [row["loss"] for row in support.metrics(name)] == pytest.approx(expected["losses"], rel=1e-3)
    assert support.metrics(name, "eval")[-1]["loss"] == pytest.approx(expected["later_eval_loss"], rel=1e-3)


@pytest.mark.parametrize("name", ["converted", "transformers", "saved_model", "tflite", "onnx", "sherpa_onnx"])
def test_a_converted_or_exported_model_of_version_2_transcribes_as_it_did(name, version_2):
    shutil.rmtree("source")
    assert_transcribes(name, EXPECTED[name])
