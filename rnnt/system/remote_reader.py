"""A remote file as a standard seekable stream, which gzip and the audio decoders need."""

import io
import os
from typing import Any

from rnnt.system.stores import store_of

_FIRST_BYTES, _MOST_BYTES = 1 << 16, 1 << 24


class RemoteReader(io.RawIOBase):
    """Fetches little after a seek, and twice as much each time that reading goes straight on.

    So a header costs one small request, a large file few requests, and at most about half of what is fetched is unused.
    """

    def __init__(self, path: str) -> None:
        self._path, self._store = path, store_of(path)
        entry = self._store.stat(path)
        if entry.is_folder:
            raise IsADirectoryError(21, "Is a directory", path)
        self._size, self._position = entry.size, 0
        self._start, self._fetched = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        end = self._start + len(self._fetched)
        if not self._start <= self._position < end:
            ahead = min(2 * len(self._fetched), _MOST_BYTES) if self._position == end else 0
            count = min(max(len(buffer), ahead, _FIRST_BYTES), self._size - self._position)
            self._start, self._fetched = self._position, self._store.read(self._path, self._position, count)
        data = memoryview(self._fetched)[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
