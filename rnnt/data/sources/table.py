"""Tables with a path column and a text column: TensorFlowASR, Common Voice, Hugging Face, any spreadsheet."""

import csv
import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rnnt.data import lines, problems
from rnnt.data.audio import read as audio
from rnnt.data.problems import Problem
from rnnt.data.sources import audio_paths
from rnnt.data.sources.fields import (
    Row,
    Rows,
    find_fields,
    is_number,
    is_plain_number,
    may_be_thousands,
    missing_column,
    row_from_fields,
    simplify,
)
from rnnt.data.text import split_words
from rnnt.errors import UserError
from rnnt.system import files

_log = logging.getLogger(__name__)


_TITLE_LINES = 50
_INTEGER = re.compile(r"[+-]?\d{1,100}")


class Layout(NamedTuple):
    """How a table is laid out. `header` is its header line, and empty where the names were inferred."""

    first_line: int
    delimiter: str
    names: list[str]
    header: str


def find_layout(path: str, require_text: bool) -> Layout | None:
    """Looks for the header below any title, or for a first row that needs none. None if this is no such table."""
    half_header = None
    for index, (number, line) in enumerate(itertools.islice(lines.stripped_lines(path), _TITLE_LINES)):
        for delimiter in DELIMITERS:
            names = split_line(line, delimiter)
            found = {"audio", "text"} & set(find_fields(tuple(names)))
            if len(found) == 2:
                return _checked(path, Layout(number + 1, delimiter, names, line))
            if found and (len(names) > 1 or not require_text) and (index == 0 or delimiter != ","):
                layout = Layout(number + 1, delimiter, names, line)
                half_header = half_header or (layout, "text" if "audio" in found else "audio")
        if (match := AUDIO_CELL.search(line)) and not line.startswith("#"):
            if half_header and half_header[1] == "text" and not require_text:
                return _checked(path, half_header[0])
            if half_header:
                raise missing_column(
                    lines.origin(path, half_header[0].first_line - 1), half_header[0].names, half_header[1]
                )
            return _without_header(path, number, line, match["delimiter"], titled=index > 0)
    return None


def read_table(path: str, layout: Layout, require_text: bool) -> Rows:
    names = tuple(layout.names)
    fields = find_fields(names)
    clips = _Clips(path, layout)
    positions = {name: layout.names.index(name) for name in layout.names if name}
    numeric = functools.cache(lambda: _numeric_columns(path, layout))  # A pass of its own, made only for extras.
    width, short_rows = None, []
    for number, values in _records(path, layout):
        origin, width = lines.origin(path, number), width or len(values)
        padded = values + [""] * (len(layout.names) - len(values))
        columns = _TypedCells(positions, padded, numeric)
        problem = _misshapen(origin, values, layout, fields, width, require_text)
        row = problem or row_from_fields(origin, names, padded, columns, require_text)
        if isinstance(row, Row) and len(values) < _named_columns(layout):
            short_rows.append(number)
        yield clips.complete(row) if isinstance(row, Row) else row
    if short_rows:
        _log.warning(
            "%s: this row has fewer cells than the header (%d in all do). The last columns are taken to be empty.",
            lines.origin(path, short_rows[0]), len(short_rows),
        )  # fmt: skip


class _TypedCells(Mapping[str, str | float | None]):
    """A row's cells by name: None if empty, a number if its whole column holds numbers, and otherwise text."""

    def __init__(self, positions: dict[str, int], values: list[str], numeric: Callable[[], set[int]]) -> None:
        self._positions, self._values, self._numeric = positions, values, numeric

    def __getitem__(self, name: str) -> str | float | None:
        cell = self._values[position := self._positions[name]]
        if not cell or position not in self._numeric():
            return cell or None
        return int(cell) if _INTEGER.fullmatch(cell) else float(cell.replace(",", "."))

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


def _numeric_columns(path: str, layout: Layout) -> set[int]:
    """The positions of the columns whose filled cells are all numbers. A code such as 007 is not one, nor is 1,250."""

    def is_quantity(cell: str) -> bool:
        return is_plain_number(cell) and (layout.delimiter == ";" or not may_be_thousands(cell))

    numeric = set(range(len(layout.names)))
    for _, values in _records(path, layout):
        if not any(values[len(layout.names) :]):  # Else its cells are shifted, and it is a bad row.
            numeric -= {i for i in numeric if i < len(values) and values[i] and not is_quantity(values[i])}
    return numeric


def _checked(path: str, layout: Layout) -> Layout:
    simple = [simplify(name) for name in layout.names]
    for position in find_fields(tuple(layout.names)).values():
        if simple.count(simple[position]) > 1:
            where = lines.origin(path, layout.first_line - 1)
            raise UserError(f"{where}: two columns are named {layout.names[position]!r}. Rename or remove one.")
    return layout


def _without_header(path: str, number: int, line: str, delimiter: str, titled: bool) -> Layout | None:
    """Only path and text, or path, duration and text, can do without names. Bars are left to the LJSpeech reader."""
    if delimiter == "|" and not titled:
        return None
    values = split_line(line, delimiter) if delimiter in ("\t", ",", ";") else []
    if values and AUDIO_CELL.search(values[0]) and not titled:
        if len(values) == 3 and is_number(values[1]):
            return Layout(number, delimiter, ["path", "duration", "text"], "")
        if len(values) == 2 and not is_number(values[1]):
            return Layout(number, delimiter, ["path", "text"], "")
    raise UserError(
        f"{lines.origin(path, number)}: no header above this row says what its columns are. "
        "Add one that names them, such as: path, duration, text, speaker."
    )


def _is_common_voice(layout: Layout) -> bool:
    return {"clientid", "path", "sentence"} <= set(map(simplify, layout.names))


def _is_quoted(path: str, layout: Layout) -> bool:
    if layout.delimiter in ",;" or '"' in layout.header:
        return True
    return not _is_common_voice(layout) and uses_quoting(path, layout.first_line, layout.delimiter)


def _records(path: str, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row. Blank rows, comments and repeats of the header are not rows."""
    split = quoted_records if _is_quoted(path, layout) else plain_records
    for number, padded, raw in split(path, layout.first_line, layout.delimiter):
        values = [cell.strip() for cell in padded]
        comment = raw.startswith("#") and not any(values[1:]) and not AUDIO_CELL.search(raw)
        if any(values) and not comment and raw.strip() != layout.header:
            yield number, values


def _misshapen(
    origin: str, values: list[str], layout: Layout, fields: dict[str, int], width: int, require_text: bool
) -> Problem | None:
    """What is wrong with a row's cells, if anything. `width` is that of the first row."""
    named = _named_columns(layout)
    shifted = len(values) > max(width, len(layout.names)) and fields.get("text", 0) < named - 1
    if shifted or any(values[named:]):
        fix = "Put text that holds one in quotes." if layout.delimiter in ",;" else "Remove it from the text."
        counts = f"{len(values)} cells for {named} columns"
        return Problem(origin, "malformed row", f"the row has {counts}, from a stray {layout.delimiter!r}. {fix}")
    filled = {field for field, position in fields.items() if position < len(values) and values[position]}
    if "audio" not in filled:
        return Problem(origin, "missing audio", f"the {layout.names[fields['audio']]!r} cell is empty.")
    if "text" not in filled and require_text:
        advice = 'A clip without words needs a JSON manifest with "text": "".'
        return Problem(origin, "missing text", f"the {layout.names[fields['text']]!r} cell is empty. {advice}")
    if len(values) < named and _may_be_shifted(values, fields):
        counts = f"only {len(values)} cells for {named} columns"
        fix = f"Give every column a cell, with a {layout.delimiter!r} for each empty one."
        return Problem(origin, "malformed row", f"the row has {counts}, so it is unclear which are missing. {fix}")
    # A duration is checked against its file, but nothing would expose a start that is 1,000 times off.
    for position in (fields[field] for field in ("offset", "end") if field in filled and layout.delimiter != ";"):
        if may_be_thousands(values[position]):
            advice = "Write it with a decimal point and no separator of thousands."
            return Problem(origin, "malformed row", f"the time {values[position]} is ambiguous. {advice}")
    return None


def _named_columns(layout: Layout) -> int:
    named = len(layout.names)
    while not layout.names[named - 1]:
        named -= 1
    return named


def _may_be_shifted(values: list[str], fields: dict[str, int]) -> bool:
    """Editors trim a row's last empty cells. That is the cause only if no time is lost, and the text is a sentence."""
    if any(fields.get(field, 0) >= len(values) for field in ("offset", "end", "channel")):
        return True
    return fields.get("text", len(values)) < len(values) and len(split_words(values[fields["text"]])) < 2


class _Clips:
    """Common Voice and LJSpeech's look-alikes name their files without the folder, and some without the extension."""

    def __init__(self, path: str, layout: Layout) -> None:
        self._folder = os.path.dirname(path)
        self._common_voice = _is_common_voice(layout)
        self._prefix: str | None = None
        self._by_id = functools.cache(lambda: audio_paths.clips_by_id(self._folder))

    def complete(self, row: Row) -> Row:
        if "/" in row.audio or "\\" in row.audio:
            return row
        if not self._common_voice and not audio_paths.is_audio(row.audio) and row.audio in self._by_id():
            return row._replace(audio=self._by_id()[row.audio])
        name = f"{row.audio}.mp3" if self._common_voice and "." not in row.audio else row.audio
        if self._prefix is None:
            self._prefix = self._subfolder(name)
        return row._replace(audio=self._prefix + name)

    def _subfolder(self, name: str) -> str:
        if files.exists(os.path.join(self._folder, name)):
            return ""
        if self._common_voice or files.is_dir(os.path.join(self._folder, "clips")):
            return "clips/"
        return "wavs/" if files.exists(os.path.join(self._folder, "wavs", name)) else ""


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
    csv.field_size_limit(max(csv.field_size_limit(), problems.MAX_LINE_CHARACTERS))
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
