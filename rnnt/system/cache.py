"""Numbers that were slow to measure, kept in the user's cache folder and never beside a corpus."""

import contextlib
import hashlib
import logging
import os
import pathlib
import sqlite3
import threading
import time
from collections.abc import Callable
from typing import Self

from rnnt.system import files

_log = logging.getLogger(__name__)


_SAVE_EVERY_SECONDS = 60


class Cache:
    """A thread-safe map from keys to floats, as a context that saves itself each minute and on exit.

    It is an SQLite database that is used in memory and replaced on disk as a whole. So it takes no file locks, and
    hosts may share a home folder.

    Args:
        kind: What is measured, which names a folder in `$XDG_CACHE_HOME/rnnt`.
        scope: Which corpus it is measured on, which names the file.
    """

    def __init__(self, kind: str, scope: object) -> None:
        self._path = files.cache_path(kind, f"{_digest(scope).hex()}.sqlite")
        self._database = self._load()
        self._lock = threading.Lock()
        self._saved_at, self._changed = time.monotonic(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._save()
            self._database.close()

    def get(self, key: object, measure: Callable[[], float]) -> float:
        """Returns the value stored for `key`, which counts by its `repr`, or else stores the result of `measure`."""
        number = int.from_bytes(_digest(key), "little", signed=True)
        with self._lock:
            known = self._database.execute("SELECT value FROM entries WHERE key = ?", [number]).fetchone()
        if known:
            return known[0]
        value = measure()
        with self._lock:
            self._database.execute("REPLACE INTO entries VALUES (?, ?)", [number, value])
            self._changed = True
            if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
                self._save()
        return value

    def _load(self) -> sqlite3.Connection:
        if os.path.exists(self._path):
            database = _in_memory()
            try:
                with _on_disk(self._path, "immutable=1") as stored:
                    stored.backup(database)
                database.execute("SELECT sum(value) FROM entries")  # Reads every page, so damage shows now.
                return database
            except sqlite3.Error as error:
                database.close()
                _log.warning("The cache %s cannot be read (%s), so the audio is measured again.", self._path, error)
        database = _in_memory()
        database.execute("CREATE TABLE entries (key INTEGER PRIMARY KEY, value REAL)")
        return database

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if not self._changed:
            return
        try:
            files.make_dirs(os.path.dirname(self._path))
            with files.replacing(self._path) as file, _on_disk(file.name, "nolock=1") as stored:
                self._database.backup(stored)
            self._changed = False
        except (OSError, sqlite3.Error) as error:
            _log.warning("Measurements are not cached (%s). Set XDG_CACHE_HOME to a writable folder.", error)


def _in_memory() -> sqlite3.Connection:
    return sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)


def _on_disk(path: str, options: str) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{pathlib.Path(path).absolute().as_uri()}?{options}", uri=True))


def _digest(key: object) -> bytes:
    return hashlib.blake2b(ascii(key).encode(), digest_size=8).digest()
