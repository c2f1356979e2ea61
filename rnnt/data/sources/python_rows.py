"""Rows given in Python: a list of dicts, a Hugging Face dataset, or anything else with a length and an index."""

import datetime
import decimal
import functools
import math
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rnnt.data import limits, row_audio
from rnnt.data.audio import reading as audio
from rnnt.data.problems import BadRow, Problem
from rnnt.data.row_audio import Dataset, RowAudio, Waveform
from rnnt.data.sources.rows import Row, Rows, names_of_field, row_from_fields


def read_python_rows(dataset: Dataset, prefix: str = "", require_text: bool = True) -> Rows:
    """Visits each row once, to measure and hash its audio, and keeps only a reference to that audio.

    Args:
        dataset: Mappings with the fields of a manifest.
        prefix: Goes before "row 12" in each origin, to tell several datasets apart.
        require_text: Whether a row without a transcript is a problem.
    """
    for index in range(len(dataset)):
        origin = f"{prefix}row {index}"
        try:
            cells = row_audio.fetch_row(dataset, index)
            yield python_row(origin, cells, require_text, f"row-{index}", functools.partial(_in_place, dataset, index))
        except BadRow as bad:
            yield bad.at(origin)


def python_row(
    origin: str,
    cells: Mapping[str, Any],
    require_text: bool,
    default_id: str,
    keep: Callable[[str, bytes | Waveform], tuple[Dataset, int, str]],
) -> Row | Problem:
    """Makes a row of Python values.

    Args:
        default_id: Of a row that holds its audio itself and gives no id.
        keep: Takes the column and the content of such audio. Returns the dataset, row and column to read it from.

    Raises:
        BadRow: If the audio is of no known form, or cannot be measured.
    """
    names = [name for name in cells if isinstance(name, str)]
    column = _best_audio_column(cells, names_of_field("audio", names))
    content = row_audio.audio_cell(cells, column)
    others = (name for name in names if name not in (column, "audio_filepath"))
    values = {"audio_filepath": content if isinstance(content, str) else origin}
    values |= {name: _scalar(cells[name]) for name in others}
    row = row_from_fields(origin, tuple(values), list(values.values()), values, require_text)
    if isinstance(row, Problem) or isinstance(content, str):
        return row
    seconds = audio.content_seconds(content)
    reference = RowAudio(*keep(column, content), row_audio.digest(content), seconds)
    return _whole_if_cut_already(row._replace(audio="", id=row.id or default_id, row_audio=reference))


def _whole_if_cut_already(row: Row) -> Row:
    """Many datasets embed a clip, and keep as its start and end where it lay in the recording that it was cut from."""
    if row.row_audio and row.offset and row.duration:
        is_cut = abs(row.duration - row.row_audio.seconds) <= limits.DURATION_TOLERANCE
        return row._replace(offset=None, duration=None) if is_cut else row
    return row


def _in_place(dataset: Dataset, index: int, column: str, content: bytes | Waveform) -> tuple[Dataset, int, str]:
    return dataset, index, column


def _best_audio_column(cells: Mapping[str, Any], names: list[str]) -> str:
    """Audio itself wins over a path: hub datasets keep a `path` or `file` column that names their author's disk."""
    filled = [name for name in names if _scalar(cells[name]) is not None]
    return min(filled, key=lambda name: isinstance(_scalar(cells[name]), str | int | float), default="audio")


def _scalar(value: Any) -> Any:
    """A cell as text, a Python number or None. Of anything larger only the type is kept, so that it can be freed."""
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    if isinstance(value, uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, decimal.Decimal | datetime.timedelta):
        return float(value) if isinstance(value, decimal.Decimal) else value.total_seconds()
    if isinstance(value, float) and math.isnan(value):  # How pandas marks an empty cell.
        return None
    return value if isinstance(value, str | int | float | None) else type(value)
