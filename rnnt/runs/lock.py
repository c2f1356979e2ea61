"""One trainer to a run folder. A trainer that was killed leaves nothing to clean up."""

import contextlib
import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from rnnt.errors import UserError
from rnnt.system import files

_log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10.0


def exclusive(folder: str) -> contextlib.AbstractContextManager[None]:
    files.make_dirs(folder)
    return (_lease if files.is_remote(folder) else _kernel_lock)(os.path.join(folder, "lock"))


def _owner() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _refusal(path: str, owner: str) -> UserError:
    return UserError(
        f"Another trainer ({owner}) is at work in {os.path.dirname(path)}. Stop it, or choose another --model_dir."
    )


@contextlib.contextmanager
def _kernel_lock(path: str) -> Iterator[None]:
    with open(path, "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _refusal(path, files.read_text(path)) from None
        file.truncate(0)
        file.write(_owner())
        file.flush()
        yield


@contextlib.contextmanager
def _lease(path: str) -> Iterator[None]:
    """Object stores have no locks, so the owner keeps rewriting a file, and a newcomer watches whether it changes."""
    if files.exists(path):
        _log.info("Waiting %g s to see whether the trainer that wrote %s is alive.", 3 * HEARTBEAT_SECONDS, path)
        before = files.read_text(path)
        time.sleep(3 * HEARTBEAT_SECONDS)
        if files.exists(path) and files.read_text(path) != before:
            raise _refusal(path, before.splitlines()[0])
    released = threading.Event()

    def beat() -> None:
        files.write(path, f"{_owner()}\n{uuid.uuid4()}")

    def keep_beating() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            try:
                beat()
            except OSError as error:
                _log.warning("Could not renew %s: %s", path, error)

    beat()
    heart = threading.Thread(target=keep_beating, name="rnnt-lease", daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        files.remove(path)
