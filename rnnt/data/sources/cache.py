"""Numbers that were slow to measure, kept in the user's cache folder and never beside a corpus."""

import bisect
import hashlib
import io
import logging
import os
import threading
import time
from array import array
from collections.abc import Callable
from typing import Self

import numpy as np

from rnnt.system import files

_log = logging.getLogger(__name__)
_ENTRY = np.dtype([("key", "<i8"), ("value", "<f8")])
_SAVE_EVERY_SECONDS = 60


class Cache:
    """A thread-safe map from keys to floats, at 16 bytes an entry. It saves itself now and then, and on exit.

    Args:
        kind: What is measured, which names a folder in `$XDG_CACHE_HOME/rnnt`.
        scope: Which corpus it is measured on, which names the file.
    """

    def __init__(self, kind: str, scope: object) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = os.path.join(home, "rnnt", kind, f"{_digest(scope).hex()}.npy")
        self._known = self._load()
        self._keys = np.ascontiguousarray(self._known["key"], np.int64).data
        self._new_keys, self._new_values = array("q"), array("d")
        self._lock = threading.Lock()
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._save()

    def get(self, key: object, measure: Callable[[], float]) -> float:
        """The value kept for `key`, which counts by its `repr`, or else the result of `measure`."""
        number = int.from_bytes(_digest(key), "little", signed=True)
        index = bisect.bisect_left(self._keys, number)
        if index < len(self._keys) and self._keys[index] == number:
            return float(self._known["value"][index])
        value = measure()
        with self._lock:
            self._new_keys.append(number)
            self._new_values.append(value)
            if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
                self._save()
        return value

    def _load(self) -> np.ndarray:
        try:
            entries = np.load(io.BytesIO(files.read_bytes(self._path)))
            if entries.dtype == _ENTRY:
                return entries
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, EOFError) as error:
            _log.warning("The cache %s cannot be read (%s), so the audio is measured again.", self._path, error)
        return np.empty(0, _ENTRY)

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if not self._new_keys:
            return
        new = np.empty(len(self._new_keys), _ENTRY)
        new["key"], new["value"] = self._new_keys, self._new_values
        entries = np.concatenate([self._known, new])
        content = io.BytesIO()
        np.save(content, entries[np.unique(entries["key"], return_index=True)[1]])
        try:
            files.make_dirs(os.path.dirname(self._path))
            files.write(self._path, content.getvalue())
        except OSError as error:
            _log.warning("Measurements are not cached (%s). Set XDG_CACHE_HOME to a writable folder.", error)


def _digest(key: object) -> bytes:
    return hashlib.blake2b(ascii(key).encode(), digest_size=8).digest()
