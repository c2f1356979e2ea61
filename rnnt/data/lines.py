"""A text file as numbered lines, whether or not it is gzipped, and whatever its byte-order mark and line ends."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from rnnt.data import limits
from rnnt.errors import UserError
from rnnt.system import files

_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"PAR1": "a Parquet file. Export it as audio files and a metadata.csv",
    b"mmap lm ": "a language model in KenLM's binary form. Give the ARPA file that it was built from",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class _BoundedGzip(io.RawIOBase):
    """Decompresses a file until it grows out of all proportion."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._gzip = gzip.GzipFile(fileobj=file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._gzip.readinto(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{self._path} is a truncated or damaged gzip file ({error}). Copy it again.") from error
        if self._gzip.tell() > max(limits.FREE_GZIP_BYTES, limits.MAX_GZIP_RATIO * self._file.tell()):
            raise UserError(
                f"{self._path} decompresses to more than the limit of {limits.MAX_GZIP_RATIO} times its size. "
                "If it is the right file, decompress it first."
            )
        return count


@contextlib.contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Opens a file with its line ends untouched. Pass what is read from it to `check_decoded`."""
    with files.open_binary(path) as file:
        compressed = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        stream: Any = io.BufferedReader(_BoundedGzip(path, file), 1 << 16) if compressed else file
        head = stream.peek(8)
        for magic, what in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise UserError(f"{path} is {what}.")
        encoding = next((name for marks, name in _BYTE_ORDER_MARKS if head.startswith(marks)), "utf-8-sig")
        try:
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
        except UnicodeError as error:
            raise UserError(f"{path} starts as {encoding.upper()} but is not. Save it as UTF-8.") from error


def check_decoded(path: str, number: int, text: str) -> None:
    """Refuses `text`, which starts on line `number`, if the file has another encoding. No guess would be safe."""
    if "\0" in text:
        raise UserError(f"{origin(path, number)}: a NUL byte marks this as binary or UTF-16. Save it as UTF-8 text.")
    if not text.isascii() and (byte := _UNDECODED.search(text)):
        where = origin(path, number + text.count("\n", 0, byte.start()))
        raise UserError(f"{where}: the byte 0x{ord(byte[0]) & 0xFF:02X} is not UTF-8. Save the file as UTF-8.")


def raw_lines(path: str) -> Iterator[tuple[int, str]]:
    """Every line with its end, and its number counted from 1."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line) > limits.MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{origin(path, number)}: the line is longer than the limit of "
                    f"{limits.MAX_LINE_CHARACTERS:,} characters. Write one utterance on each line."
                )
            check_decoded(path, number, line)
            # Files joined by `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
            yield number, "" if line == "\x1a" else line.removeprefix("\ufeff")


def stripped_lines(path: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, without white space at either end."""
    return ((number, stripped) for number, line in raw_lines(path) if (stripped := line.strip()))


def lines_of_named_file(path: str) -> Iterator[tuple[int, str]]:
    """`stripped_lines` of a path as a user gave it, which may be wrong."""
    if not files.exists(resolved := files.resolve(path)) or files.is_dir(resolved):
        raise UserError(f"There is no file {path}. Correct the path.")
    return stripped_lines(resolved)


def keyed_lines(path: str) -> Iterator[tuple[str, str, str]]:
    """The origin, the first word and the rest of each line. The rest may be empty."""
    for number, line in stripped_lines(path):
        key, *rest = line.split(maxsplit=1)
        yield origin(path, number), key, "".join(rest)


def first_character(path: str) -> str:
    """The first character that is not white space, or "" if there is none."""
    with open_text(path) as file:
        return next((block.lstrip()[0] for block in iter(lambda: file.read(4096), "") if not block.isspace()), "")


def find_file(folder: str, name: str) -> str | None:
    """The path of `name` in `folder`, gzipped or not."""
    paths = (os.path.join(folder, name + suffix) for suffix in ("", ".gz"))
    return next((path for path in paths if files.exists(path) and not files.is_dir(path)), None)


def origin(path: str, number: int) -> str:
    return f"{path}, line {number}"
