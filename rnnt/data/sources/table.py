"""Tables with a path column and a text column: TensorFlowASR, Common Voice, Hugging Face, any spreadsheet."""

import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rnnt.data import lines
from rnnt.data.problems import Problem
from rnnt.data.scripts import split_words
from rnnt.data.sources import cells, listing
from rnnt.data.sources.rows import (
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
        for delimiter in cells.DELIMITERS:
            names = cells.split_line(line, delimiter)
            found = {"audio", "text"} & set(find_fields(tuple(names)))
            if len(found) == 2:
                return _checked(path, Layout(number + 1, delimiter, names, line))
            if found and (len(names) > 1 or not require_text) and (index == 0 or delimiter != ","):
                layout = Layout(number + 1, delimiter, names, line)
                half_header = half_header or (layout, "text" if "audio" in found else "audio")
        if (match := cells.AUDIO_CELL.search(line)) and not line.startswith("#"):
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
    values = cells.split_line(line, delimiter) if delimiter in ("\t", ",", ";") else []
    if values and cells.AUDIO_CELL.search(values[0]) and not titled:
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
    return not _is_common_voice(layout) and cells.uses_quoting(path, layout.first_line, layout.delimiter)


def _records(path: str, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row. Blank rows, comments and repeats of the header are not rows."""
    split = cells.quoted_records if _is_quoted(path, layout) else cells.plain_records
    for number, padded, raw in split(path, layout.first_line, layout.delimiter):
        values = [cell.strip() for cell in padded]
        comment = raw.startswith("#") and not any(values[1:]) and not cells.AUDIO_CELL.search(raw)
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
        self._by_id = functools.cache(lambda: listing.clips_by_id(self._folder))

    def complete(self, row: Row) -> Row:
        if "/" in row.audio or "\\" in row.audio:
            return row
        if not self._common_voice and not listing.is_audio(row.audio) and row.audio in self._by_id():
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
