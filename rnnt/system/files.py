"""File access for local paths and for everything that `tf.io.gfile` serves (`gs://`, `ram://`).

Local paths take the standard library's route, so that reading a corpus does not import TensorFlow.
Both routes fail with `OSError`.
"""

import codecs
import contextlib
import glob as local_glob
import gzip
import io
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from stat import S_ISREG
from typing import Any, BinaryIO

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_PACKAGE_SCHEME = "rnnt://"
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # First, since one of its marks starts with UTF-16's.
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def resolve(path: str | os.PathLike[str]) -> str:
    """Expands `~`, and `rnnt://`, which names the data shipped in this package."""
    path = os.fspath(path)
    if path.startswith(_PACKAGE_SCHEME):
        return os.path.join(_PACKAGE, "assets", path.removeprefix(_PACKAGE_SCHEME))
    return os.path.expanduser(path)


def cache_path(kind: str, name: str) -> str:
    """Where a cached file belongs: in the folder `kind` of `$XDG_CACHE_HOME/rnnt`, which may not exist yet."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rnnt", kind, name)


def real_path(path: str) -> str:
    """An absolute path without symbolic links."""
    return path.rstrip("/") if is_remote(path) else os.path.realpath(path)


def is_remote(path: str) -> bool:
    """Whether a path starts with a scheme, such as `gs://`."""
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
    """Returns the whole content of a file."""
    with open_binary(path) as file:
        return file.read()


@contextlib.contextmanager
def open_text(path: str, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    """Opens a text file for reading, with its line ends untouched.

    Args:
        path: A file, gzipped or not, in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark.
        errors: What to do with bytes that do not decode, as for `open`.

    Raises:
        OSError: If the file cannot be read. Damaged compression gives a `gzip.BadGzipFile`.
        UnicodeError: If the file has another encoding.
    """
    try:
        with open_binary(path) as file:
            stream: Any = file
            if stream.peek(2).startswith(_GZIP_MAGIC):
                stream = gzip.GzipFile(fileobj=file)
            head = stream.peek(4)
            encoding = next((name for name, marks in _BYTE_ORDER_MARKS.items() if head.startswith(marks)), "utf-8-sig")
            with io.TextIOWrapper(stream, encoding, errors, newline="") as text:
                yield text
    except (EOFError, zlib.error) as error:
        raise gzip.BadGzipFile(str(error)) from error


def read_text(path: str) -> str:
    """Returns the whole text of a file. `open_text` says which files it takes, and what it raises."""
    with open_text(path) as file:
        return file.read()


def read_json(path: str) -> Any:
    """Returns the value in a JSON file. Raises `OSError` if it cannot be read, and `ValueError` if it is not JSON."""
    return json.loads(read_text(path))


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
    """Adds UTF-8 text to the end of a file, which is made if it is missing."""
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
    """Whether there is a file or a folder at `path`."""
    return _gfile("exists", path) if is_remote(path) else os.path.exists(path)


def is_dir(path: str) -> bool:
    """Whether there is a folder at `path`."""
    return _gfile("isdir", path) if is_remote(path) else os.path.isdir(path)


def size(path: str) -> int:
    """The size of a file in bytes."""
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
    """The sorted paths that match a pattern. In a local one, `**` matches any depth of folders."""
    return sorted(_gfile("glob", pattern) if is_remote(pattern) else local_glob.glob(pattern, recursive=True))


def make_dirs(path: str) -> None:
    """Makes a folder and those above it, unless they exist."""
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
