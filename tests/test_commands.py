import os
import re
import select
import signal
import subprocess
import sys

import pytest

from tests import support
from tests.inference import runs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", support.COMMANDS)
def test_help_shows_examples_and_does_not_start_tensorflow(name):
    printed, imported = support.run("rnnt", name, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert printed.startswith(f"usage: rnnt {name}") and f"examples:\n  rnnt {name}" in printed
    assert "argparse" in imported and "tensorflow" not in imported


@pytest.mark.parametrize("name", support.COMMANDS)
def test_a_mistyped_flag_does_not_start_tensorflow(name):
    _, logged = support.run("rnnt", name, "--modle_dir=x", env={"PYTHONPROFILEIMPORTTIME": "1"}, code=2)
    assert f"rnnt {name}: error:" in logged and "tensorflow" not in logged


def test_every_command_is_described():
    described = re.search(r"commands:\n(.*?)\n\n", support.run("rnnt", code=2, fresh=True)[1], re.S)[1]
    assert sorted(line.split()[0] for line in described.splitlines()) == support.COMMANDS


def test_a_mistake_gives_one_message_and_no_traceback(tmp_path):
    printed, logged = support.run("rnnt.train", "--gin_file=demo.gin", "--gin.TRAIN_STEP=5", cwd=tmp_path, code=2)
    assert not printed and not list(tmp_path.iterdir())
    assert (
        logged
        == "rnnt train: The override TRAIN_STEP=5: the config has no macro TRAIN_STEP. Did you mean TRAIN_STEPS?\n"
    )


def test_a_dry_run_reports_and_writes_nothing(light, tmp_path):
    flags = f"--gin_file={light}", "--gin_bindings=BATCH_SECONDS=8", "--gin_param", "SEED=3", "--dry_run"
    printed, logged = support.run("rnnt.train", *flags, cwd=tmp_path)
    assert [line.split(":")[0] for line in printed.splitlines()][:3] == ["Parameters", "Data", "Costliest batch"]
    assert "s an update" in printed and not list(tmp_path.iterdir())
    assert logged.startswith("Devices: 1 replica") and "One update: up to 8 s" in logged


def test_a_fresh_process_trains_as_the_tests_do_and_writes_a_profile_into_the_default_folder(tiny, trained, tmp_path):
    (tmp_path / "flags").write_text(f"--gin_file={tiny}\n--gin.PROFILE_STEPS=2\n--gin.EVAL_DATA=None\n")
    printed, logged = support.run("rnnt.train", "--flagfile=flags", cwd=tmp_path, fresh=True)
    assert not printed and logged.startswith("Devices: 1 replica")
    fresh, tuned = (
        [row["loss"] for row in support.metrics(run)] for run in (tmp_path / "runs/tiny", trained.model_dir)
    )
    assert fresh == pytest.approx(tuned, rel=1e-3)
    assert list(tmp_path.glob("runs/tiny/plugins/profile/*/*.xplane.pb"))


def test_words_appear_while_the_pipe_is_open_and_an_interrupt_ends_the_line(tmp_path):
    run = runs.write_run(tmp_path, runs.FAMILIES["streaming"])
    command = [sys.executable, "-m", "rnnt.transcribe", f"--model_dir={run}", "--stream", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        try:
            child.stdin.write((runs.SPEECH[:24000] * 32768).astype("<i2").tobytes())
            assert select.select([child.stdout], [], [], 300)[0]
            early = os.read(child.stdout.fileno(), 1000)
            child.send_signal(signal.SIGINT)
            assert child.wait(300) == 130
            assert early.strip() and b"\n" not in early and child.stdout.read().endswith(b"\n")
        finally:
            child.kill()
