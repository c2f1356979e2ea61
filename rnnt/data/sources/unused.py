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
    """Passes `rows` on, and warns once of each unused column of times, and of a column that names several splits.

    Args:
        wanted: The extra columns that were asked for by name, which are therefore used.
    """
    layouts: dict[tuple[str, ...], list[str]] = {}
    settled, splits = set(map(simplify, wanted)), set()
    for row in rows:
        if not isinstance(row, Problem) and row.columns and not row.record:
            if (names := tuple(row.columns)) not in layouts and len(layouts) < _MOST_LAYOUTS:
                layouts[names] = _suspects(names)
            for name in layouts.get(names, ()):
                if simplify(name) not in settled and _warns(row, name, splits):
                    settled.add(simplify(name))
        yield row


def _suspects(names: tuple[str, ...]) -> list[str]:
    used = set(find_fields(names).values())
    others = (name for position, name in enumerate(names) if position not in used)
    return [name for name in others if simplify(name) in _SPLIT_COLUMNS or looks_like_time(name, simplify(name))]


def _warns(row: Row, name: str, splits: set[str | None]) -> bool:
    value = row.columns[name]
    if simplify(name) in _SPLIT_COLUMNS:
        splits.add(split_kind(str(value)))
        if len(kinds := sorted(filter(None, splits))) > 1:
            _log.warning(
                "%s: the column %r names several splits (%s), and all are read. Put each split in a file of its own.",
                row.origin, name, ", ".join(kinds),
            )  # fmt: skip
        return len(kinds) > 1
    if value in (None, "") or (is_loose_pair(simplify(name)) and not is_time(value)):
        return False
    read = "the whole file is read" if row.offset is None else "the row's other times are used"
    _log.warning(
        "%s: the column %r looks like a time, but is not used: %s. A segment's times are named start and end, "
        "with any unit as in start_ms.", row.origin, name, read,
    )  # fmt: skip
    return True
