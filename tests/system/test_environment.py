import os
import sys

import pytest

from rnnt import prepare
from rnnt.system import parallel, process


@pytest.fixture
def job(monkeypatch, tmp_path):
    """A job with 12 of a machine's 64 CPUs in its affinity mask."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(os, "environ", {"MALLOC_ARENA_MAX": "1"})
    monkeypatch.setattr(parallel, "_CGROUPS", tmp_path)
    (tmp_path / "cpu").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("quota", "slurm", "expected"),
    [
        ({}, "", 12),
        ({"cpu.max": "max 100000\n"}, "32", 12),
        ({"cpu.max": "250000 100000\n"}, "", 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "8", 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "8", 1),
    ],
)
def test_threads_follow_the_tightest_limit_on_the_job(job, quota, slurm, expected):
    for name, text in quota.items():
        (job / name).write_text(text)
    os.environ["SLURM_CPUS_PER_TASK"] = slurm
    process.set_defaults()
    assert parallel.usable_cpus() == expected
    assert os.environ.get("TF_NUM_INTRAOP_THREADS") == (None if expected == 12 else str(expected))


def test_windows_gets_one_sentence(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    assert prepare.main(["--data=train.jsonl"]) == 2
    assert (
        capsys.readouterr().err == "rnnt prepare: rnnt runs on Linux and macOS. On Windows, install it within WSL 2.\n"
    )
