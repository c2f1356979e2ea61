"""Writes large checkpoints on a thread, while training goes on."""

import concurrent.futures
import logging
import os
from collections.abc import Callable

_log = logging.getLogger(__name__)

_SMALL_BYTES = 32e6  # Such a write takes less time than an update.
_MEMORY_SHARE = 0.2  # Of the machine's, that a copy of the state may hold on to beside an update.


class CheckpointWriter:
    """Runs one write at a time. A write's error is raised by the next call of any method."""

    def __init__(self) -> None:
        self._pending: concurrent.futures.Future | None = None

    def start(self, write: Callable[[], None], size: int) -> None:
        """Calls `write`, which holds `size` bytes until it returns: on a thread, unless they are few or too many."""
        self.wait()
        if size < _SMALL_BYTES:
            write()
        elif size > _MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            _log.info("Training waits for this checkpoint: its %.1f GB might not fit beside an update.", size / 1e9)
            write()
        else:
            thread = concurrent.futures.ThreadPoolExecutor(1, "rnnt-checkpoint")
            self._pending = thread.submit(write)
            thread.shutdown(wait=False)

    def poll(self) -> None:
        """Raises the error of a write that has failed, without waiting for one that is under way."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once nothing is being written."""
        if self._pending:
            concurrent.futures.wait([self._pending])  # After Ctrl-C here, the write is still known.
            finished, self._pending = self._pending, None
            finished.result()
