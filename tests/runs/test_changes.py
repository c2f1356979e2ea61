"""A run goes on across deliberate changes and small accidents."""

import json
import logging
import re
import shutil
import threading

import numpy as np
import pytest

from rnnt import Recognizer, Runner
from rnnt.data.tokenizers import SentencePieceTokenizer
from rnnt.errors import Failure, UserError
from rnnt.runners import Hook
from rnnt.runs.checkpoints import Checkpoints
from tests import support

pytestmark = pytest.mark.slow


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.model_dir, tmp_path / "run")


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rnnt"), "propagate", True)
    return caplog


def test_deliberate_changes_are_recorded_and_then_belong_to_the_run(run, tmp_path):
    fewer = support.write_rows(tmp_path / "fewer.jsonl", support.demo_rows("train", 15))
    changes = ["LEARNING_RATE=1e-4", "BATCH_SECONDS=30", f"TRAIN_DATA={fewer}", "FineTuning.frozen=encoder"]
    changes += ["TRAIN_STEPS=14", "EVAL_DATA=None"]
    with pytest.raises(UserError, match="pass --allow_changes"):
        Runner.from_gin([], changes, run, "cpu")
    with pytest.raises(UserError, match=r"blocks: 1 -> 2\nUndo the change to resume, or choose"):
        Runner.from_gin([], ["ConformerEncoder.blocks=2"], run, "cpu", allow_changes=True)
    before = support.last_state(run)
    Runner.from_gin([], changes, run, "cpu", allow_changes=True).train()
    after = support.last_state(run)
    moved = {name.split("/")[2] for name in after if "weights/model" in name and np.any(after[name] != before[name])}
    assert moved == {"predictor", "joiner"}
    (record,) = json.loads((run / "run.json").read_text())["changes"]
    assert record["step"] == 12 and len(record["changes"]) == 4
    assert Runner.from_gin(model_dir=run, devices="cpu").step == 14

    thawed = Runner.from_gin([], ["FineTuning.frozen=[]"], run, "cpu", allow_changes=True).trainer.state()
    slots = {name.split("/")[3]: thawed[name].any() for name in thawed if "mean/model" in name and "kernel" in name}
    assert slots == {"encoder": False, "predictor": True, "joiner": True}


class StopAtOnce(Hook):
    def on_start(self, runner):
        runner.stop()


def test_a_jump_of_the_rate_is_announced_with_a_way_to_go_on_gently(run, logged):
    def announced(*overrides, **options):
        logged.clear()
        runner = Runner.from_gin([], ["TRAIN_STEPS=24", *overrides], run, "cpu", hooks=[StopAtOnce()], **options)
        runner.train()
        return runner.recipe.optimizer.learning_rate(11), re.search(r"jump.*--gin\.(\S+) --allow_changes", logged.text)

    last = support.metrics(run)[-1]["learning_rate"]
    rate, advice = announced()
    assert rate > 10 * last
    rate, again = announced(advice[1], allow_changes=True)
    assert rate == pytest.approx(last, rel=0.01) and not again


def test_a_clip_that_has_gone_gets_a_way_on(light, tmp_path):
    rows = [
        {
            "audio_filepath": str(shutil.copy(support.DEMO / "sample.wav", tmp_path / f"{i}.wav")),
            "text": "one two three",
        }
        for i in range(3)
    ]
    overrides = [f"TRAIN_DATA={support.write_rows(tmp_path / 'rows.jsonl', rows)}", "EVAL_DATA=None"]
    Runner.from_gin([light], overrides, tmp_path / "run", "cpu").save()
    (tmp_path / "1.wav").unlink()
    with pytest.raises(UserError, match="--skip_bad"):
        Runner.from_gin(model_dir=tmp_path / "run", devices="cpu")
    with pytest.raises(UserError, match="--allow_changes"):
        Runner.from_gin(model_dir=tmp_path / "run", devices="cpu", skip_bad=True)
    Runner.from_gin(model_dir=tmp_path / "run", devices="cpu", skip_bad=True, allow_changes=True).train(until=1)
    assert "training corpus" in json.loads((tmp_path / "run/run.json").read_text())["changes"][0]["changes"][0]


def test_another_tokenizer_of_the_same_size_is_refused(run):
    own = SentencePieceTokenizer()
    own.load(str(run / "tokenizer"))
    other = SentencePieceTokenizer(own.size)
    other.train(row["text"][::-1] for row in support.demo_rows("train", 100))
    assert other.size == own.size
    other.save(str(run / "tokenizer"))
    for use in (Recognizer.load, lambda run: Runner.from_gin(model_dir=run, devices="cpu")):
        with pytest.raises(UserError, match="is not the one that the checkpoint of step 12"):
            use(run)


def test_training_until_step_0_does_nothing(tiny, tmp_path):
    Runner.from_gin([tiny], ["Recipe.evaluate_source=True"], tmp_path, "cpu").train(until=0)
    assert not list(tmp_path.glob("checkpoints/*"))
    assert Runner.from_gin([tiny], ["LEARNING_RATE=0.1"], tmp_path, "cpu").step == 0


def test_training_goes_on_while_a_large_checkpoint_is_written(light, lightly_trained, tmp_path, monkeypatch):
    monkeypatch.setattr("rnnt.runs.checkpoints._SMALL_BYTES", 0)
    monkeypatch.setattr("rnnt.runs.checkpoints._SHARD_BYTES", 10_000)
    two_updates_later, save = threading.Event(), Checkpoints.save

    def slow_save(checkpoints, step, arrays):
        assert two_updates_later.wait(120)
        if step == 12:
            raise Failure("The disk is full.")
        save(checkpoints, step, arrays)

    monkeypatch.setattr(Checkpoints, "save", slow_save)
    hooks = [lambda runner, _: runner.step == 5 and two_updates_later.set()]
    with pytest.raises(Failure, match="disk is full"):
        Runner.from_gin([light], ["EVAL_DATA=None"], tmp_path, "cpu", hooks=hooks).train()
    checkpoints = Checkpoints(f"{tmp_path}/checkpoints")
    assert checkpoints.steps() == [3, 6, 9] and int(checkpoints.read(3)["counters/step"]) == 3
    assert len(list(tmp_path.glob("checkpoints/step-9.data*"))) > 1
    support.assert_identical(checkpoints.read(9), lightly_trained.folder.checkpoints.read(9))
