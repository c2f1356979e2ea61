import itertools
import threading

import pytest

from rnnt.system.parallel import prefetch, thread_map


def test_results_keep_their_order_and_an_error_its_place():
    with prefetch(lambda x: 12 // x, [1, 2, 3, 4, 6, 0], threads=3) as results:
        assert [next(results) for _ in range(5)] == [12, 6, 4, 3, 2]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_prefetching_takes_few_jobs_ahead_and_leaves_a_hanging_one_behind():
    jobs, hanging, release, ended = itertools.count(), threading.Event(), threading.Event(), []

    def load(job):
        if job:
            hanging.set()
            ended.append(release.wait(60))

    with prefetch(load, jobs, threads=2) as results:
        next(results)
        hanging.wait(60)
    assert not ended and next(jobs) == 4
    release.set()


def test_an_error_tells_running_calls_to_stop_and_waits_for_them():
    started, stop, ended = threading.Event(), threading.Event(), []

    def work(item):
        if not item:
            started.wait(60)
            raise OSError("disk full")
        started.set()
        ended.append(stop.wait(60))

    with pytest.raises(OSError, match="disk full"):
        list(thread_map(work, [0, 1], threads=2, on_stop=stop.set))
    assert ended == [True]
