"""A user's text file as numbered lines, with errors that name the line and the fix."""

import contextlib
import gzip
import io
import math
import os
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any

from rnnt.data import problems
from rnnt.errors import UserError
from rnnt.system import files

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"PAR1": "a Parquet file, where text is needed. A corpus in Parquet is read only without gzip",
    b"mmap lm ": "a language model in KenLM's binary form. Give the ARPA file that it was built from",
}
_BLOCK_CHARACTERS = 1 << 22
_UNDECODED = re.compile("[\udc80-\udcff]")


def _pieces(path: str, read: Callable[[io.TextIOWrapper], str]) -> Generator[str, None, None]:
    """Calls `read` on the open file until its end. Pass the pieces to `check_decoded`."""
    try:
        with files.open_text(path, errors="surrogateescape") as file:
            stream: Any = file.buffer
            _refuse_other_formats(path, stream.peek(8))
            allowed = math.inf
            if isinstance(stream, gzip.GzipFile):
                allowed = max(problems.FREE_GZIP_CHARACTERS, problems.MAX_GZIP_RATIO * files.size(path))
            while piece := read(file):
                allowed -= len(piece)
                if allowed < 0:
                    raise UserError(
                        f"{path} decompresses to more than the limit of {problems.MAX_GZIP_RATIO} times its size. "
                        "If it is the right file, decompress it first."
                    )
                yield piece
    except gzip.BadGzipFile as error:
        raise UserError(f"{path} is a truncated or damaged gzip file ({error}). Copy it again.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} starts as {error.encoding.upper()} but is not. Save it as UTF-8.") from error


def _refuse_other_formats(path: str, head: bytes) -> None:
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {what}.")


def read_start(path: str, characters: int) -> str:
    """Returns up to that many characters from the start of a file. Pass them to `check_decoded`."""
    with contextlib.closing(_pieces(path, lambda file: file.read(characters))) as pieces:
        return next(pieces, "")


def check_decoded(path: str, number: int, text: str) -> None:
    """Refuses `text`, which starts on line `number`, if the file has another encoding. No guess would be safe."""
    if "\0" in text:
        raise UserError(f"{origin(path, number)}: a NUL byte marks this as binary or UTF-16. Save it as UTF-8 text.")
    if not text.isascii() and (byte := _UNDECODED.search(text)):
        where = origin(path, number + text.count("\n", 0, byte.start()))
        raise UserError(f"{where}: the byte 0x{ord(byte[0]) & 0xFF:02X} is not UTF-8. Save the file as UTF-8.")


def raw_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yields each line's number, counted from 1, and the line with its end.

    Raises:
        UserError: If the file is not text as `files.open_text` reads it, or exceeds a limit.
        OSError: If it cannot be opened.
    """
    limit = problems.MAX_LINE_CHARACTERS
    pieces = _pieces(path, lambda file: file.readline(limit + 1))
    for number, line in enumerate(pieces, start=1):
        if len(line) > limit:
            raise _too_long(path, number, "Write one utterance on each line.")
        check_decoded(path, number, line)
        # Files joined by `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
        yield number, "" if line == "\x1a" else line.removeprefix("\ufeff")


def stripped_lines(path: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, without white space at either end."""
    return ((number, stripped) for number, line in raw_lines(path) if (stripped := line.strip()))


def lines_of_named_file(path: str) -> Iterator[tuple[int, str]]:
    """`stripped_lines` of a path as a user typed it: `~` is expanded, and a missing file is a `UserError`."""
    return stripped_lines(_existing(path))


def blocks_of_named_file(path: str) -> Iterator[tuple[int, bytes]]:
    """For a file too large to take line by line: some megabytes of whole lines at a time, and the first one's number.

    The blocks are UTF-8, and their lines end in a line feed. Otherwise it is as `lines_of_named_file`.
    """
    number = 1
    limit = problems.MAX_LINE_CHARACTERS
    path = _existing(path)
    for text in _pieces(path, lambda file: file.read(_BLOCK_CHARACTERS) + file.readline(limit + 1)):
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if len(text) - text.rfind("\n", 0, -1) > limit:
            raise _too_long(path, number + text.count("\n", 0, -1), "Is it the right file?")
        block = text.encode(errors="replace")
        if b"\0" in block or block.count(b"?") != text.count("?"):  # Much faster than the check itself.
            check_decoded(path, number, text)
        yield number, block
        number += block.count(b"\n")


def _too_long(path: str, number: int, advice: str) -> UserError:
    limit = f"{problems.MAX_LINE_CHARACTERS:,} characters"
    return UserError(f"{origin(path, number)}: the line is longer than the limit of {limit}. {advice}")


def _existing(path: str) -> str:
    resolved = files.resolve(path)
    if not files.exists(resolved) or files.is_dir(resolved):
        raise UserError(f"There is no file {path}. Correct the path.")
    return resolved


def keyed_lines(path: str) -> Iterator[tuple[str, str, str]]:
    """The origin, the first word and the rest of each line. The rest may be empty."""
    for number, line in stripped_lines(path):
        key, *rest = line.split(maxsplit=1)
        yield origin(path, number), key, "".join(rest)


def first_character(path: str) -> str:
    """The first character that is not white space, or "" if there is none."""
    for block in _pieces(path, lambda file: file.read(4096)):
        if not block.isspace():
            return block.lstrip()[0]
    return ""


def find_file(folder: str, name: str) -> str | None:
    """The path of `name` in `folder`, gzipped or not."""
    for suffix in ("", ".gz"):
        path = os.path.join(folder, name + suffix)
        if files.exists(path) and not files.is_dir(path):
            return path
    return None


def origin(path: str, number: int) -> str:
    """How messages name a line."""
    return f"{path}, line {number}"
