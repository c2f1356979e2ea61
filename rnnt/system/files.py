"""File access for local paths, and for the remote ones that `rnnt.system.files` serves (`gs://`, `s3://`, `ram://`).

Local paths take the standard library's route. Both routes fail with `OSError`.
"""

import codecs
import contextlib
import functools
import glob as local_glob
import gzip
import io
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from stat import S_ISREG
from typing import Any, BinaryIO, NamedTuple, cast

from rnnt.errors import UserError

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_PACKAGE_SCHEME = "rnnt://"
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # First, since one of its marks starts with UTF-16's.
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class Entry(NamedTuple):
    """What is at a path, its size in bytes, and when it last changed in nanoseconds."""

    is_folder: bool
    size: int
    changed: int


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


def open_binary(path: str) -> BinaryIO:
    """Opens a file for reading and seeking."""
    return io.BufferedReader(RemoteReader(path)) if is_remote(path) else open(path, "rb")


def read_bytes(path: str) -> bytes:
    """Returns the whole content of a file."""
    if is_remote(path):
        return store_of(path).read_all(path)
    with open(path, "rb") as file:
        return file.read()


def read_range(path: str, start: int, count: int) -> bytes:
    """Returns `count` bytes from `start` on. From remote storage that is one request, for just those."""
    if is_remote(path):
        return store_of(path).read(path, start, count) if count else b""
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(count)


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
    if is_remote(path):
        with tempfile.NamedTemporaryFile(prefix="rnnt-") as local:
            yield cast(BinaryIO, local)
            local.flush()
            store_of(path).upload(local.name, path)
        return
    temporary = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with open(temporary, "wb") as file:
            yield file
        sync(temporary)
        os.replace(temporary, path)
    finally:
        remove(temporary)


@contextlib.contextmanager
def staging(folder: str) -> Iterator[str]:
    """For a library that writes only local files. Yields `folder`, or for a remote one a folder to be uploaded."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="rnnt-") as local:
        yield local
        upload(local, folder)


def upload(local: str, folder: str) -> None:
    """Copies all that is in a local folder into a remote one."""
    for parent, _, names in os.walk(local):
        make_dirs(target := folder.rstrip("/") + parent.removeprefix(local))
        for name in sorted(names):
            store_of(folder).upload(os.path.join(parent, name), f"{target}/{name}")


@contextlib.contextmanager
def local_copy(folder: str) -> Iterator[str]:
    """For a library that reads only local files. Yields `folder`, or for a remote one a temporary copy of it."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="rnnt-") as local:
        _download(folder, local)
        yield local


def _download(folder: str, local: str) -> None:
    for name in set(list_dir(folder)) - {"", ".", ".."}:  # An object's name may hold anything.
        source, target = os.path.join(folder, name), os.path.join(local, name)
        if is_dir(source):
            os.mkdir(target)
            _download(source, target)
        else:
            with open_binary(source) as remote, open(target, "wb") as file:
                shutil.copyfileobj(remote, file)


def write(path: str, content: str | bytes) -> None:
    """Writes a whole file atomically."""
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def append(path: str, text: str) -> None:
    """Adds UTF-8 text to the end of a file, which is made if it is missing."""
    if is_remote(path):
        store_of(path).append(path, text.encode())
    else:
        with open(path, "ab") as file:
            file.write(text.encode())


def sync(path: str) -> None:
    """Returns once a written file would survive a power cut. Object stores promise that on closing."""
    if not is_remote(path):
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def _remote_entry(path: str) -> Entry | None:
    try:
        return store_of(path).stat(path)
    except FileNotFoundError:
        return None


def exists(path: str) -> bool:
    """Whether there is a file or a folder at `path`."""
    return _remote_entry(path) is not None if is_remote(path) else os.path.exists(path)


def is_dir(path: str) -> bool:
    """Whether there is a folder at `path`."""
    if is_remote(path):
        return (entry := _remote_entry(path)) is not None and entry.is_folder
    return os.path.isdir(path)


def size(path: str) -> int:
    """The size of a file in bytes."""
    return store_of(path).stat(path).size if is_remote(path) else os.path.getsize(path)


def stat(path: str) -> tuple[int, int]:
    """The size of a file, and when it last changed in nanoseconds. A folder, a pipe or a device is an error."""
    if is_remote(path):
        remote = store_of(path).stat(path)
        regular, result = not remote.is_folder, (remote.size, remote.changed)
    else:
        local = os.stat(path)
        regular, result = S_ISREG(local.st_mode), (local.st_size, local.st_mtime_ns)
    if not regular:
        raise OSError(22, "Not a regular file", path)
    return result


def list_dir(path: str) -> list[str]:
    """The sorted names in a folder."""
    names = store_of(path).list_dir(path) if is_remote(path) else os.listdir(path)
    return sorted({name.strip("/") for name in names})


def glob(pattern: str) -> list[str]:
    """The sorted paths that match a pattern. In a local one, `**` matches any depth of folders."""
    paths = store_of(pattern).glob(pattern) if is_remote(pattern) else local_glob.glob(pattern, recursive=True)
    return sorted(paths)


def make_dirs(path: str) -> None:
    """Makes a folder and those above it, unless they exist."""
    if is_remote(path):
        store_of(path).make_dirs(path)
    else:
        os.makedirs(path, exist_ok=True)


def remove(path: str) -> None:
    """Removes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            store_of(path).remove(path)
        else:
            os.remove(path)


_CLIENTS = {"gs": "gcsfs", "s3": "s3fs"}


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


class ObjectStore:
    """Buckets. An object appears whole or not at all, and a folder is only the start of some objects' names."""

    def __init__(self, scheme: str) -> None:
        import fsspec

        self._scheme = scheme
        try:
            self._client = fsspec.filesystem(scheme, use_listings_cache=False)  # Other processes write there too.
        except ImportError as error:
            raise UserError(f"{scheme}:// needs a package that is missing: pip install {_CLIENTS[scheme]}") from error

    def read(self, path: str, start: int, size: int) -> bytes:
        return self._call("cat_file", path, start=start, end=start + size)

    def read_all(self, path: str) -> bytes:
        return self._call("cat_file", path)

    def upload(self, local: str, path: str) -> None:
        with self._explained(path):
            self._client.put_file(local, path)

    def append(self, path: str, content: bytes) -> None:
        """An object cannot grow, so it is written anew."""
        with contextlib.suppress(FileNotFoundError):
            content = self.read_all(path) + content
        self._call("pipe_file", path, content)

    def stat(self, path: str) -> Entry:
        found = self._call("info", path)
        changed = found.get("mtime") or found.get("LastModified")  # As each client names it. A folder has none.
        return Entry(found["type"] == "directory", found["size"], round(changed.timestamp() * 1e9) if changed else 0)

    def list_dir(self, path: str) -> list[str]:
        folder = path.partition("://")[2].rstrip("/")
        # Other tools mark a folder with an empty object of its own name.
        return [name[len(folder) + 1 :] for name in self._call("ls", path, detail=False) if name.rstrip("/") != folder]

    def glob(self, pattern: str) -> list[str]:
        return [f"{self._scheme}://{name}" for name in self._call("glob", pattern)]

    def make_dirs(self, path: str) -> None:
        """There is nothing to make. The client's own method would create a misspelt bucket."""

    def remove(self, path: str) -> None:
        self._call("rm_file", path)

    def _call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        with self._explained(path):
            return getattr(self._client, method)(path, *arguments, **options)

    @contextlib.contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(2, "No such file or directory", path) from error
        except Exception as error:  # The clients pass on those of their transports and of their credentials.
            raise OSError(f"{path}: {str(error) or type(error).__name__}") from error


class TensorFlowStore:
    """What `tf.io.gfile` serves, such as `ram://` or a plug-in's scheme."""

    def __init__(self) -> None:
        import tensorflow as tf

        self._gfile = tf.io.gfile

    def read(self, path: str, start: int, size: int) -> bytes:
        with as_os_error(path), self._gfile.GFile(path, "rb") as file:
            file.seek(start)
            return file.read(size)

    def read_all(self, path: str) -> bytes:
        return self.read(path, 0, -1)

    def upload(self, local: str, path: str) -> None:
        temporary = f"{path}.{uuid.uuid4().hex[:8]}.partial"
        try:
            with as_os_error(path):
                self._gfile.copy(local, temporary)
                self._gfile.rename(temporary, path, overwrite=True)
        finally:
            with contextlib.suppress(FileNotFoundError):
                self.remove(temporary)

    def append(self, path: str, content: bytes) -> None:
        with as_os_error(path), self._gfile.GFile(path, "ab") as file:
            file.write(content)

    def stat(self, path: str) -> Entry:
        found = self._call("stat", path)
        return Entry(found.is_directory, found.length, found.mtime_nsec)

    def list_dir(self, path: str) -> list[str]:
        return self._call("listdir", path)

    def glob(self, pattern: str) -> list[str]:
        return self._call("glob", pattern)

    def make_dirs(self, path: str) -> None:
        self._call("makedirs", path)

    def remove(self, path: str) -> None:
        self._call("remove", path)

    def _call(self, function: str, path: str) -> Any:
        with as_os_error(path):
            return getattr(self._gfile, function)(path)


def store_of(path: str) -> ObjectStore | TensorFlowStore:
    """The store that serves a remote path."""
    return _store(path.partition("://")[0])


@functools.cache
def _store(scheme: str) -> ObjectStore | TensorFlowStore:
    return ObjectStore(scheme) if scheme in _CLIENTS else TensorFlowStore()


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
