"""Splits the lines of a table into cells, with CSV quoting or without."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from rnnt.data import limits, lines
from rnnt.data.audio import reading as audio
from rnnt.errors import UserError

DELIMITERS = "\t,;|"
AUDIO_CELL = re.compile(
    rf"""(?:{"|".join(map(re.escape, audio.EXTENSIONS))})"? *(?P<delimiter>[{DELIMITERS}]|\r?$)""",
    re.IGNORECASE | re.MULTILINE,
)
"""The end of a cell that names an audio file, which marks a line as a row rather than a title or running text."""

_QUOTING_RULE = 'Put the whole cell in quotes, and write each " inside it as "".'


class Record(NamedTuple):
    number: int
    cells: list[str]
    raw: str


def split_line(line: str, delimiter: str) -> list[str]:
    """A lenient reading of one line, for recognising a header or a layout."""
    return [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))]


def plain_records(path: str, first_line: int, delimiter: str) -> Iterator[Record]:
    for number, line in itertools.islice(lines.raw_lines(path), first_line - 1, None):
        yield Record(number, line.split(delimiter), line)


def quoted_records(path: str, first_line: int, delimiter: str) -> Iterator[Record]:
    """Raises `_QuotingError` at a quote that is out of place, since the rows after it cannot be told apart."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))
    consumed: list[str] = []

    def feed() -> Iterator[str]:
        for _, line in itertools.islice(lines.raw_lines(path), first_line - 1, None):
            consumed.append(line)
            yield line

    number = first_line
    try:
        for cells in csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=True):
            if len(consumed) > 1 and any(_holds_a_row(cell, delimiter) for cell in cells):
                raise csv.Error("it runs over the next row")
            yield Record(number, cells, "".join(consumed))
            number += len(consumed)
            consumed.clear()
    except csv.Error as error:
        where = lines.origin(path, number)
        raise _QuotingError(f"{where}: a quote is out of place or not closed ({error}). {_QUOTING_RULE}") from error


class _QuotingError(UserError):
    """A table breaks the rules of CSV quoting."""


def uses_quoting(path: str, first_line: int, delimiter: str) -> bool:
    """Whether a table of tabs or bars came from a CSV writer, rather than having quotes that belong to its text.

    It did if every quote in it follows the rules, none joins what could be two rows, and some cell is quoted for
    a reason that only a writer has.
    """
    evidence = False
    try:
        for _, cells, raw in quoted_records(path, first_line, delimiter):
            for cell in cells if '"' in raw else ():
                quoted = '"' + cell.replace('"', '""') + '"' in raw
                spans_rows = delimiter in cell and not set(cell).isdisjoint("\r\n")
                if spans_rows or ('"' in cell and not quoted):
                    return False
                evidence |= quoted and bool(set(cell) & set(f'"\r\n{delimiter}') or AUDIO_CELL.search(cell))
    except _QuotingError:
        return False
    return evidence


def _holds_a_row(cell: str, delimiter: str) -> bool:
    return "\n" in cell.replace("\r", "\n") and delimiter in cell and AUDIO_CELL.search(cell) is not None
