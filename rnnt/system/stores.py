"""Remote storage: `gs://` and `s3://` through fsspec, and any other scheme through `tf.io.gfile`.

TensorFlow has no `s3://`, and its own `gs://` fetches 64 MiB for the smallest read. Every method fails with `OSError`.
"""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from rnnt.errors import UserError

_CLIENTS = {"gs": "gcsfs", "s3": "s3fs"}


class Entry(NamedTuple):
    """What is at a path, its size in bytes, and when it last changed in nanoseconds."""

    is_folder: bool
    size: int
    changed: int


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
