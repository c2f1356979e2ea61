"""Ends a run that hangs, and says where."""

import contextlib
import dataclasses
import faulthandler
import logging
import os
import threading
import time
from collections.abc import Iterator

import tensorflow as tf

from rnnt.errors import STALLED_EXIT_CODE

_log = logging.getLogger(__name__)

_STDERR = 2
_TICK = 0.5


@dataclasses.dataclass
class _Watch:
    activity: str
    seconds: float
    elapsed: float = 0.0


class Watchdog:
    """Gives each activity a time limit, but not while functions run eagerly: someone is then in a debugger.

    Args:
        seconds: The limit; None for none.
        allowance: Added for activities that are slow by nature: starting, tracing and compiling.
    """

    def __init__(self, seconds: float | None = None, allowance: float = 0.0) -> None:
        self._seconds, self._allowance = seconds, allowance
        self._watch: _Watch | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def watching(self, activity: str, slow: bool = False) -> Iterator[None]:
        """Limits the time within it. Leaving an inner activity is progress, and starts the outer one's time anew."""
        if self._seconds is None or tf.config.functions_run_eagerly():
            yield
            return
        outer = self._watch
        self._start(activity, self._seconds + slow * self._allowance)
        try:
            yield
        finally:
            if outer:
                self._start(outer.activity, outer.seconds)
            else:
                self._watch = None

    @contextlib.contextmanager
    def watching_without_python(self, activity: str) -> Iterator[None]:
        """For a slow call that keeps the GIL, as joining a cluster does. A stall in it exits with code 1."""
        if self._seconds is None:
            yield
            return
        seconds = self._seconds + self._allowance
        _log.info("%s, for at most %g s (Recipe.stall_seconds and startup_seconds).", activity.capitalize(), seconds)
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _start(self, activity: str, seconds: float) -> None:
        with self._lock:
            self._watch = _Watch(activity, seconds)
            if self._thread is None:
                self._thread = threading.Thread(target=self._patrol, name="rnnt-watchdog", daemon=True)
                self._thread.start()

    def _patrol(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                if (watch := self._watch) is None:
                    self._thread = None
                    return
            watch.elapsed += _TICK  # Not by the clock, which also runs while the process is suspended.
            if watch.elapsed > watch.seconds:
                _abort(watch)


def _abort(watch: _Watch) -> None:
    faulthandler.dump_traceback(_STDERR, all_threads=True)
    message = (
        f"\nNo progress for {watch.seconds:g} s while {watch.activity}; every thread's stack is above.\n"
        "Run again to go on. If this was no hang, raise Recipe.stall_seconds or Recipe.startup_seconds.\n"
    )
    os.write(_STDERR, message.encode())
    os._exit(STALLED_EXIT_CODE)  # No exception can reach a thread that is stuck inside TensorFlow or a read.
