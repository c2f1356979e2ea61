"""How many CPUs this process was given. On a cluster or in a container that is fewer than the machine has."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # Of versions 2 and 1.


def schedulable_cpus() -> int:
    """The CPUs in the affinity mask, which `taskset` and Slurm's binding set. macOS has no such mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus() -> int:
    """The least of the affinity mask, a container's CPU quota, and Slurm's `--cpus-per-task`."""
    return max(min([schedulable_cpus(), *_limits()]), 1)


def _limits() -> Iterator[int]:
    if (per_task := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        yield int(per_task)
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError):
            quota, period = " ".join((_CGROUPS / name).read_text() for name in names).split()
            if quota.isdecimal():  # No limit is written "max" or "-1".
                yield math.ceil(int(quota) / int(period))
