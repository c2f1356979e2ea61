"""Rows given in Python: a list of dicts, a Hugging Face dataset, or anything else with a length and an index."""

import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnt.data import row_audio
from rnnt.data.audio import reading as audio
from rnnt.data.problems import BadRow, Problem
from rnnt.data.row_audio import Dataset, RowAudio
from rnnt.data.sources.rows import Row, Rows, find_fields, names_of_field, row_from_fields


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
            yield _row(dataset, index, origin, require_text)
        except BadRow as bad:
            yield bad.at(origin)


def _row(dataset: Dataset, index: int, origin: str, require_text: bool) -> Row | Problem:
    cells = row_audio.fetch_row(dataset, index)
    names = [name for name in cells if isinstance(name, str)]
    column = _best_audio_column(cells, names_of_field("audio", names))
    content = row_audio.audio_cell(cells, column)
    path = content if isinstance(content, str) else f"row-{index}"
    others = (name for name in names if name not in (column, "audio_filepath"))
    values = {"audio_filepath": path} | {name: _scalar(cells[name]) for name in others}
    row = row_from_fields(origin, find_fields(tuple(values)), list(values.values()), values, require_text)
    if isinstance(row, Problem) or isinstance(content, str):
        return row
    reference = RowAudio(dataset, index, column, row_audio.digest(content), audio.content_seconds(content))
    return row._replace(audio="", id=row.id or path, row_audio=reference)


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
    if isinstance(value, float) and math.isnan(value):  # How pandas marks an empty cell.
        return None
    return value if isinstance(value, str | int | float | None) else type(value)
