"""Warns of columns that a reader passes over although they may change what the rows mean."""

import logging
from collections.abc import Iterable

from rnnt.data.problems import Problem
from rnnt.data.sources.rows import Row, Rows, find_fields, is_time, simplify
from rnnt.data.sources.splits import split_kind
from rnnt.data.sources.times import is_loose_pair, looks_like_time

_log = logging.getLogger(__name__)
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_MOST_LAYOUTS = 100


def watch_unused(rows: Rows, wanted: Iterable[str]) -> Rows:
    """Passes `rows` on, and warns once of each unused column of times, and of rows that belong to several splits.

    Args:
        wanted: The extra columns that were asked for by name, which are therefore used.
    """
    layouts: dict[tuple[str, ...], list[str]] = {}
    settled = set(map(simplify, wanted))
    in_column, in_path = _Splits(), _Splits()
    for row in rows:
        if not isinstance(row, Problem) and row.columns and not row.record:
            if (names := tuple(row.columns)) not in layouts and len(layouts) < _MOST_LAYOUTS:
                layouts[names] = _suspects(names)
            for name in layouts.get(names, ()):
                if (simple := simplify(name)) in settled:
                    continue
                if simple in _SPLIT_COLUMNS:
                    in_column.add(str(row.columns[name]), f"the column {name!r}", row.origin)
                elif _warns_of_time(row, name):
                    settled.add(simple)
            if "/" in row.audio:
                in_path.add(row.audio.partition("/")[0], "the audio's folder", row.origin)
        yield row


class _Splits:
    """The kinds of split that rows have named. The second gets a warning."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def add(self, name: str, source: str, origin: str) -> None:
        if len(self._kinds) < 2 and (kind := split_kind(name)):
            self._kinds.add(kind)
            if len(self._kinds) == 2:
                _log.warning(
                    "%s: %s names several splits (%s), and all are read. Put each split in a file of its own.",
                    origin, source, ", ".join(sorted(self._kinds)),
                )  # fmt: skip


def _suspects(names: tuple[str, ...]) -> list[str]:
    used = set(find_fields(names).values())
    others = (name for position, name in enumerate(names) if position not in used)
    return [name for name in others if simplify(name) in _SPLIT_COLUMNS or looks_like_time(name, simplify(name))]


def _warns_of_time(row: Row, name: str) -> bool:
    value = row.columns[name]
    has_digit = any(map(str.isdigit, value)) if isinstance(value, str) else value is not None
    if not has_digit or (is_loose_pair(simplify(name)) and not is_time(value)):
        return False
    read = "the whole file is read" if row.offset is None else "the row's other times are used"
    _log.warning(
        "%s: the column %r looks like a time, but is not used: %s. A segment's times are named start and end, "
        "with any unit as in start_ms.", row.origin, name, read,
    )  # fmt: skip
    return True
