"""A run folder's metrics.jsonl."""

import json
import math
import os
from collections.abc import Callable
from typing import Any

from rnnt.system import files

__all__ = ["read_metrics"]

Row = dict[str, Any]


def read_metrics(folder: str | os.PathLike[str]) -> list[Row]:
    """Reads what a run has logged. It is safe to call while the run trains.

    Args:
        folder: The run folder.

    Returns:
        One dict for each line of metrics.jsonl, in order; none if there is no such file. A last line that is
        unfinished is left out. A value that was NaN or infinite is None.
    """
    text = files.read_text(_path(folder)) if files.exists(_path(folder)) else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def append_metrics(folder: str, row: Row) -> None:
    """Adds one line to the metrics.jsonl of the run in `folder`."""
    files.append(_path(folder), _line(row))


def keep_metrics(folder: str, wanted: Callable[[Row], bool]) -> None:
    """Rewrites metrics.jsonl with only the rows that are `wanted`, as a resumed run does before it repeats steps."""
    files.write(_path(folder), "".join(_line(row) for row in read_metrics(folder) if wanted(row)))


def _path(folder: str | os.PathLike[str]) -> str:
    return os.path.join(files.resolve(folder), "metrics.jsonl")


def _line(row: Row) -> str:
    """JSON has no NaN or infinity; they become null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}) + "\n"
