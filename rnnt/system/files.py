"""File access for local paths and for everything that `tf.io.gfile` serves (`gs://`, `ram://`).

Local paths take the standard library's route, so that reading a corpus does not import TensorFlow.
Both routes fail with `OSError`.
"""

import contextlib
import glob as local_glob
import io
import os
import re
import uuid
from collections.abc import Iterator
from stat import S_ISREG
from typing import Any, BinaryIO

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_PACKAGE_SCHEME = "rnnt://"
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def resolve(path: str | os.PathLike[str]) -> str:
    """Expands `~`, and `rnnt://`, which names the data shipped in this package."""
    path = os.fspath(path)
    if path.startswith(_PACKAGE_SCHEME):
        return os.path.join(_PACKAGE, "assets", path.removeprefix(_PACKAGE_SCHEME))
    return os.path.expanduser(path)


def is_remote(path: str) -> bool:
    return _SCHEME.match(path) is not None


@contextlib.contextmanager
def as_os_error(path: str) -> Iterator[None]:
    """Turns TensorFlow's file errors into the standard library's."""
    import tensorflow as tf

    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(2, "No such file or directory", path) from error
    except tf.errors.OpError as error:
        raise OSError(f"{path}: {error.message}") from error


def _gfile(function: str, path: str, *arguments: Any) -> Any:
    import tensorflow as tf

    with as_os_error(path):
        return getattr(tf.io.gfile, function)(path, *arguments)


class _RemoteReader(io.RawIOBase):
    """A `GFile` as a standard seekable stream, which gzip and soundfile need."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._size = size(path)
        self._file = _gfile("GFile", path, "rb")
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        with as_os_error(self._path):
            self._file.seek(self._position)
            data = self._file.read(count)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_binary(path: str) -> BinaryIO:
    """Opens a file for reading and seeking."""
    return io.BufferedReader(_RemoteReader(path), 1 << 18) if is_remote(path) else open(path, "rb")


def read_bytes(path: str) -> bytes:
    with open_binary(path) as file:
        return file.read()


def read_text(path: str) -> str:
    return read_bytes(path).decode("utf-8-sig")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole."""
    temporary = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if is_remote(path):
            with as_os_error(path), _gfile("GFile", temporary, "wb") as remote:
                remote.write(b"")  # A GFile is created by its first write.
                yield remote
            _gfile("rename", temporary, path, True)
        else:
            with open(temporary, "wb") as file:
                yield file
            sync(temporary)
            os.replace(temporary, path)
    finally:
        remove(temporary)


def write(path: str, content: str | bytes) -> None:
    """Writes a whole file atomically."""
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def append(path: str, text: str) -> None:
    if is_remote(path):
        with as_os_error(path), _gfile("GFile", path, "ab") as remote:
            remote.write(text.encode())
    else:
        with open(path, "ab") as file:
            file.write(text.encode())


def sync(path: str) -> None:
    """Returns once a written file would survive a power cut. Object stores promise that on closing."""
    if not is_remote(path):
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def exists(path: str) -> bool:
    return _gfile("exists", path) if is_remote(path) else os.path.exists(path)


def is_dir(path: str) -> bool:
    return _gfile("isdir", path) if is_remote(path) else os.path.isdir(path)


def size(path: str) -> int:
    return _gfile("stat", path).length if is_remote(path) else os.path.getsize(path)


def stat(path: str) -> tuple[int, int]:
    """The size of a file, and when it last changed in nanoseconds. A folder, a pipe or a device is an error."""
    if is_remote(path):
        remote = _gfile("stat", path)
        regular, result = not remote.is_directory, (remote.length, remote.mtime_nsec)
    else:
        local = os.stat(path)
        regular, result = S_ISREG(local.st_mode), (local.st_size, local.st_mtime_ns)
    if not regular:
        raise OSError(22, "Not a regular file", path)
    return result


def list_dir(path: str) -> list[str]:
    """The sorted names in a folder."""
    names = _gfile("listdir", path) if is_remote(path) else os.listdir(path)
    return sorted({name.strip("/") for name in names})


def glob(pattern: str) -> list[str]:
    return sorted(_gfile("glob", pattern) if is_remote(pattern) else local_glob.glob(pattern, recursive=True))


def make_dirs(path: str) -> None:
    if is_remote(path):
        _gfile("makedirs", path)
    else:
        os.makedirs(path, exist_ok=True)


def remove(path: str) -> None:
    """Removes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            _gfile("remove", path)
        else:
            os.remove(path)
