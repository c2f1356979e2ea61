"""Defaults for the process, set before TensorFlow is imported. A variable that the user has set is left alone."""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator

from rnnt.errors import UserError
from rnnt.system import quiet_import
from rnnt.system.cpus import schedulable_cpus, usable_cpus

DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",  # Its errors still arrive, as exceptions.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    # With glibc's eight heaps a core, tensors of ever new sizes leave holes in each, and resident memory creeps up.
    "MALLOC_ARENA_MAX": str(max(usable_cpus() // 2, 1)),
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From malloc.h.


def check_platform() -> None:
    """Raises a `UserError` on Windows, which lacks the file locks and signals that runs rely on."""
    if sys.platform == "win32":
        raise UserError("rnnt runs on Linux and macOS. On Windows, install it within WSL 2.")


def set_defaults() -> None:
    check_platform()
    if usable_cpus() < schedulable_cpus():  # TensorFlow follows the affinity mask, but no other limit.
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(usable_cpus()))
    if platform.machine() == "x86_64":  # TensorFlow itself chooses oneDNN only on a CPU with AVX-512 or VNNI.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if "MALLOC_ARENA_MAX" not in os.environ and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, int(DEFAULTS["MALLOC_ARENA_MAX"]))  # glibc has read its variables.
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
        quiet_import.install()


def keep_freed_memory() -> None:
    """Has glibc reuse what an update frees. It would return it, and the next update would fault each page in again."""
    is_tuned = "MALLOC_MMAP_THRESHOLD_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 512 << 20)


@contextlib.contextmanager
def collecting_garbage_rarely() -> Iterator[None]:
    """For a command. Importing TensorFlow and tracing make many lasting objects, which each collection visits."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 50_000))
    atexit.register(gc.freeze)  # The collections at exit would take another second.
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
