"""Thread pools sized to the CPUs that this process was given, and a progress bar for their work."""

import collections
import contextlib
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

_CGROUPS = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # cgroup v2, then v1.


def schedulable_cpus() -> int:
    """The CPUs in the affinity mask, which `taskset` and Slurm's binding set. macOS has no such mask."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_cpus() -> int:
    """The least of the affinity mask, a container's CPU quota, and Slurm's `--cpus-per-task`."""
    return max(min([schedulable_cpus(), *_limits()]), 1)


def _limits() -> Iterator[int]:
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if per_task.isdecimal():
        yield int(per_task)
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError):
            quota, period = " ".join((_CGROUPS / name).read_text() for name in names).split()
            if quota.isdecimal():  # No limit is written "max" or "-1".
                yield math.ceil(int(quota) / int(period))


THREADS = min(32, 2 * usable_cpus())  # Decoding and waiting for storage both release the GIL.


def blocks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields lists of `size` items, of which the last may be shorter."""
    iterator = iter(items)
    while block := list(itertools.islice(iterator, size)):
        yield block


def thread_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int = THREADS,
    *,
    ahead: int | None = None,
    wait: bool = True,
    on_stop: Callable[[], None] | None = None,
) -> Generator[Result, None, None]:
    """`map` on a pool of threads. Results and errors come in order. An error or `close` drops the calls not begun.

    Args:
        function: Called once for each item, on any thread.
        items: Read lazily, on the caller's thread.
        threads: How many calls run at a time.
        ahead: How many results are computed before they are asked for. By default 32 for each thread.
        wait: Whether stopping waits for the calls that are running.
        on_stop: Called before that wait, to tell long calls to end early.
    """
    pool = ThreadPoolExecutor(threads, thread_name_prefix="rnnt-data")
    try:
        submitted = (pool.submit(function, item) for item in items)
        pending = collections.deque(itertools.islice(submitted, ahead or 32 * threads))
        while pending:
            pending.extend(itertools.islice(submitted, 1))
            yield pending.popleft().result()
    finally:
        if on_stop:
            on_stop()
        pool.shutdown(wait=wait, cancel_futures=True)


def prefetch(
    function: Callable[[Item], Result], jobs: Iterable[Item], threads: int | None = None
) -> contextlib.closing[Generator[Result, None, None]]:
    """`thread_map` as a context, for results as large as batches. Leaving it never waits for a read that hangs.

    Args:
        function: Called once for each job, on any thread.
        jobs: May be endless: about one for each thread is taken before its result is asked for.
        threads: By default one for each CPU of the job, up to 16.
    """
    workers = threads or min(usable_cpus(), 16)
    return contextlib.closing(thread_map(function, jobs, workers, ahead=workers + 1, wait=False))


def progress(items: Iterable[Item], description: str, unit: str, total: int | None = None) -> Iterable[Item]:
    """Passes `items` on, and shows a bar on standard error if that is a terminal and the work takes a while.

    Args:
        items: What is being worked through.
        description: The label before the bar, such as "Reading".
        unit: What an item is, in the plural.
        total: The number of items, if they have no length.
    """
    return tqdm(items, description, total, leave=False, unit=f" {unit}", disable=None, delay=0.5, dynamic_ncols=True)
