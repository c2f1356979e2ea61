"""One trainer to a run folder. A trainer that was killed leaves nothing to clean up."""

import contextlib
import errno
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
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)  # As Lustre, NFS and FUSE mounts say it.


@contextlib.contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """Holds a folder, which is made if it is missing. Raises a `UserError` if another trainer holds it."""
    files.make_dirs(folder)
    path = os.path.join(folder, "lock")
    with contextlib.ExitStack() as held:
        if files.is_remote(path):
            held.enter_context(_lease(path))
        else:
            try:
                held.enter_context(_kernel_lock(path))
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                _log.info("The file system of %s has no locks, so a lease guards the run.", folder)
                held.enter_context(_lease(path))
        yield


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


def _read_lease(path: str) -> str:
    try:
        return files.read_text(path)
    except FileNotFoundError:
        return ""


@contextlib.contextmanager
def _lease(path: str) -> Iterator[None]:
    """Where there are no locks, the owner keeps rewriting a file, and a newcomer watches whether it changes."""
    if before := _read_lease(path):
        _log.info("Waiting %g s to see whether the trainer that wrote %s is alive.", 3 * HEARTBEAT_SECONDS, path)
        time.sleep(3 * HEARTBEAT_SECONDS)
        if (after := _read_lease(path)) and after != before:
            raise _refusal(path, after.splitlines()[0])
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
