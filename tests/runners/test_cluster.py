"""The manual's Slurm script, and a cluster's evaluator."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from rnnt import train
from rnnt.data.shards import write_shards
from rnnt.data.sources import load_corpus
from tests import support

pytestmark = pytest.mark.slow

# The mock hands its arguments to the test, which starts the tasks, and exits with the code that it gets back.
SRUN = '#!/bin/sh\nprintf "%s\\n" "$@" > asking && mv asking asked\nread code\nexit "$code"\n'
SCONTROL = '#!/bin/sh\necho "$@" >> scontrol.log\n'
JOB = {"SLURM_JOB_ID": "77", "SLURM_CPUS_PER_TASK": "32"}
STEP = {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}


@pytest.fixture
def sbatch(tmp_path):
    """Runs the manual's script in `tmp_path`, and returns its exit code. `tasks` is given srun's command."""
    (script,) = re.findall(r"```sh\n(#!.*?)```", (support.ROOT / "docs/scaling.md").read_text(), re.S)
    for name, text in {"job": script, "srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(tasks):
        env, asked = JOB | {"PATH": f"{tmp_path}:{os.defpath}"}, tmp_path / "asked"
        with subprocess.Popen([tmp_path / "job"], cwd=tmp_path, env=env, stdin=subprocess.PIPE, text=True) as job:
            while not asked.exists():
                assert job.poll() is None
                time.sleep(0.02)
            option, *command = asked.read_text().splitlines()
            asked.unlink()
            assert option == "--cpus-per-task=32"
            job.communicate(f"{tasks(command)}\n")
        return job.returncode

    return run


def test_the_slurm_script_requeues_when_its_time_is_up_and_then_succeeds(sbatch, worker, light, tmp_path):
    write_shards(load_corpus(f"{Path(light).parent}/train.jsonl"), str(tmp_path / "shards"), 2)
    (tmp_path / "librispeech.gin").write_text(
        f"include '{light}'\nimport tests.runners.faults\nRecipe.hooks = [@SendSignal()]\nSendSignal.step = 1\n"
        "EVAL_DATA = None\nTRAIN_STEPS = 4\n"
    )

    def tasks(command, code, **more):
        ranks = ({"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURMD_NODENAME": "127.0.0.1"} for rank in "01")
        envs = (JOB | STEP | rank | more | {"TF_CONFIG": ""} for rank in ranks)
        first, second = (worker(0, *command, env=env, cwd=tmp_path) for env in envs)
        with first, second:
            assert all("2 replicas (CPU:0 on each of 2 hosts)" in task.finish(code)[1] for task in (first, second))
        return code

    assert sbatch(lambda command: tasks(command, 75, SIGNAL="SIGUSR1")) == 0
    assert support.last_state(tmp_path / "runs/big")["counters/step"] == 2
    assert (tmp_path / "scontrol.log").read_text() == "requeue 77\n"
    assert sbatch(lambda command: tasks(command, 0)) == 0
    assert [row["step"] for row in support.metrics(tmp_path / "runs/big")] == [1, 2, 3, 4]
    assert (tmp_path / "scontrol.log").read_text() == "requeue 77\n"


def test_the_slurm_script_fails_as_training_did(sbatch, tmp_path):
    assert sbatch(lambda command: 4) == 4 and not (tmp_path / "scontrol.log").exists()


def test_the_evaluator_scores_each_checkpoint_and_does_not_train(tiny, trained, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(trained.model_dir, tmp_path / "run")
    before = (folder / "metrics.jsonl").read_bytes()
    jobs = {"worker": ["127.0.0.1:1"], "evaluator": ["127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": "evaluator", "index": 0}}))
    assert train.main([f"--gin_file={tiny}", f"--model_dir={folder}"]) == 0
    assert re.findall(r"step (\d+): WER", capsys.readouterr().out) == ["6", "9", "12"]
    assert support.metrics(folder / "watch", "eval")[-1]["loss"] == support.metrics(folder, "eval")[-1]["loss"]
    assert (folder / "metrics.jsonl").read_bytes() == before
