"""The one rule for what the commands write: unasked, a command replaces nothing but its own earlier output.

A command knows its output by a receipt in the user's cache folder, which holds a hash of the file's name and content.
So nothing is left beside the output, and a file that someone has edited since is theirs.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import BinaryIO, cast

from rnnt.errors import UserError
from rnnt.system import files

_log = logging.getLogger(__name__)

STANDARD_OUTPUT = "-"
_HEAD_BYTES = 1 << 16


class Outputs:
    """Checks and writes the output files of one command.

    A file that exists is refused if it is an input. Otherwise it is replaced only if it is empty, if this command
    wrote it and it is unchanged, or if it would get the very same bytes. A symbolic link leads to its target, and
    `-`, a pipe or a device is written to as it is.

    Args:
        command: Its name, such as "evaluate". One command's output is not another's to replace.
        overwrite: The flag `--overwrite`, which allows replacing any file.
        inputs: The paths that the command reads, and None for a flag that was not given. They are iterated only
            if an output exists.
        json_keys: The keys by which a line of this command's JSON is known where there is no receipt.
    """

    def __init__(
        self, command: str, overwrite: bool = False, inputs: Iterable[str | None] = (), json_keys: Collection[str] = ()
    ) -> None:
        self._command = command
        self._overwrite = overwrite
        self._json_keys = set(json_keys)
        self._inputs = functools.cache(lambda: {_identity(files.resolve(path)) for path in set(inputs) if path})
        self._receipts = functools.cache(_read_receipts)
        self._keeps_receipts = True

    def check(self, path: str, may_be_same: Callable[[bytes], bool] = lambda start: False) -> bool:
        """Refuses an output before the work begins, and makes its folder.

        Args:
            path: As the user gave it.
            may_be_same: Given the start of a file that would be refused, whether the new content may turn out to equal
                that file's. If so, `open` decides.

        Returns:
            Whether the matter is settled, rather than left to `open`.

        Raises:
            UserError: If `path` is a folder, is read-only, or may not be replaced.
        """
        path = files.resolve(path)
        if is_stream(path):
            return True
        if not files.exists(path):
            files.make_dirs(os.path.dirname(files.real_path(path)))
            return True
        if files.is_dir(path):
            raise UserError(f"{path} is a folder, and the output is a file. Give a file's name.")
        if not files.is_remote(path) and not os.access(path, os.W_OK):
            raise UserError(f"{path} is read-only. Give another output, or make it writable.")
        if self._overwrite:
            return True
        if _identity(path) in self._inputs():
            raise _refusal(path, "is one of its inputs")
        if not files.size(path) or self._wrote(path):
            return True
        with files.open_binary(path) as file:
            if not may_be_same(file.read(_HEAD_BYTES)):
                raise self._not_ours(path)
        return False

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        """Opens an output, and makes missing folders. A file changes only once its new content is whole.

        Raises:
            UserError: As `check` does, at the latest on leaving the block.
        """
        path = files.resolve(path)
        if is_stream(path):
            with writing_through(path) as stream:
                yield stream
        elif self.check(path, may_be_same=lambda start: True):
            with writing_through(path) as file:
                yield file
            self._add_receipt(path)
        else:
            with tempfile.TemporaryFile() as new:
                yield cast(BinaryIO, new)
                new.seek(0)
                if _hash(cast(BinaryIO, new)) != _hash_file(path):
                    raise self._not_ours(path)
            self._add_receipt(path)

    def write(self, path: str, content: str | bytes) -> None:
        """Writes a whole output, as `open` does."""
        with self.open(path) as file:
            file.write(content.encode() if isinstance(content, str) else content)

    def _not_ours(self, path: str) -> UserError:
        return _refusal(path, f"is not known to be an unchanged output of `rnnt {self._command}`")

    def _wrote(self, path: str) -> bool:
        ledger, key = self._receipt_location(path)
        if known := self._receipts(ledger).get(key):
            return _hash_file(path) == known
        return bool(self._json_keys) and _has_json_keys(path, self._json_keys)

    def _receipt_location(self, path: str) -> tuple[str, str]:
        """The file that holds the receipts of a path's folder, and the path's key in it."""
        folder, name = os.path.split(files.real_path(path))
        return files.cache_path("outputs", _hash_name(folder)), _hash_name(f"{self._command} {name}")

    def _add_receipt(self, path: str) -> None:
        """Appends one line, so that commands can write to one folder at the same time."""
        ledger, key = self._receipt_location(path)
        digest = _hash_file(path)
        receipts = self._receipts(ledger)
        is_new = receipts.get(key) != digest
        receipts[key] = digest
        try:
            if is_new and self._keeps_receipts:
                files.make_dirs(os.path.dirname(ledger))
                files.append(ledger, f"{key} {digest}\n")
        except OSError as error:
            self._keeps_receipts = False
            _log.warning(
                "Outputs are not remembered (%s), so replacing them may take --overwrite. "
                "Set XDG_CACHE_HOME to a writable folder.",
                error,
            )


def is_standard_output(path: str | None) -> bool:
    """Whether a path is `-`, or another name of standard output such as /dev/stdout. Reports must then go elsewhere."""
    return path in (STANDARD_OUTPUT, "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


def is_stream(path: str) -> bool:
    """Whether a path is standard output, a pipe, a device or a descriptor that the shell has opened."""
    if is_standard_output(path) or path.startswith(("/dev/stderr", "/dev/fd/", "/proc/self/fd/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def check_folder(path: str, *, is_ours: bool, overwrite: bool) -> None:
    """The rule for an output that is a whole folder: it is new, empty, or the command's own.

    Args:
        path: Of the folder.
        is_ours: Whether it holds an earlier output of the command.
        overwrite: Allows a folder with other files. Those whose names the output needs are then replaced.

    Raises:
        UserError: If `path` cannot be a folder, or holds other files.
    """
    if is_stream(path) or (files.exists(path) and not files.is_dir(path)):
        raise UserError(f"{path} is no folder, and this output is several files. Give a folder as --output.")
    if not files.exists(path):
        return
    names = [name for name in files.list_dir(path) if not name.startswith(".")]
    if names and not is_ours and not overwrite:
        raise UserError(
            f"{path} holds other files, such as {names[0]}. Give a new or empty folder as --output, "
            "or pass --overwrite to write among them."
        )


@contextlib.contextmanager
def writing_through(path: str) -> Iterator[BinaryIO]:
    """Opens a path as the shell's `>` does, but makes missing folders, and changes a file only once it is whole."""
    if is_standard_output(path):
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif is_stream(path):
        with open(path, "ab") as stream:
            yield stream
    elif os.path.isfile(path) and os.stat(path).st_nlink > 1:  # A new file would not have its other names.
        with tempfile.TemporaryFile() as new:
            yield cast(BinaryIO, new)
            new.seek(0)
            with open(path, "wb") as file:
                shutil.copyfileobj(new, file)
    else:
        target = files.real_path(path)
        files.make_dirs(os.path.dirname(target))
        with files.replacing(target) as replacement:
            if os.path.isfile(target):
                shutil.copymode(target, replacement.name)
            yield replacement


def _read_receipts(ledger: str) -> dict[str, str]:
    """The latest digest under each key."""
    receipts = {}
    with contextlib.suppress(OSError), open(ledger, errors="replace") as lines:
        for line in lines:
            key, _, digest = line.strip().partition(" ")
            receipts[key] = digest
    return receipts


def _refusal(path: str, reason: str) -> UserError:
    return UserError(f"This would overwrite {path}, which {reason}. Give another output, or pass --overwrite.")


def _identity(path: str) -> object:
    """Equal for all the names of one file."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return path


def _has_json_keys(path: str, keys: set[str]) -> bool:
    try:
        with files.open_text(path) as lines:
            return all(keys <= json.loads(line).keys() for line in lines)
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _hash(file: BinaryIO) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]


def _hash_file(path: str) -> str:
    with files.open_binary(path) as file:
        return _hash(file)


def _hash_name(name: str) -> str:
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
