"""Picks the extra columns of a row: those beside its audio, text and times."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnt.data.corpus import Corpus, has_extras
from rnnt.data.problems import BadRow, Problem
from rnnt.data.sources.rows import find_fields, malformed, simplify
from rnnt.errors import UserError, did_you_mean

SPEAKER = "speaker"
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def check_names(columns: Sequence[str] | None) -> None:
    """Raises `UserError` unless `columns` is None or a sequence of names."""
    if columns is not None and (isinstance(columns, str) or not all(isinstance(name, str) for name in columns)):
        raise UserError(f'Extra columns are a list of names, such as ["speaker"], not {columns!r}.')


def pick_extras(cells: Mapping[str, Any], speaker: str | None, columns: Sequence[str] | None) -> dict[str, Any]:
    """Returns the `extras` of an utterance.

    Args:
        cells: All that the source says about it, by column. A type stands for a value that was too large to keep.
        speaker: The speaker, by whichever name or file the source gives it.
        columns: The names to pick. None picks every filled column that is not a standard field.

    Raises:
        BadRow: If a named column is missing or empty, or holds neither text nor a finite number.
    """
    if columns is not None:
        return {name: _named(name, {SPEAKER: speaker} if name == SPEAKER else cells) for name in columns}
    standard = set(find_fields(tuple(cells)).values())
    others = (item for position, item in enumerate(cells.items()) if position not in standard)
    return {name: value for name, value in others if value is not None and not isinstance(value, type)}


def with_columns(corpus: Corpus, columns: Sequence[str]) -> tuple[Corpus, list[Problem]]:
    """Returns `corpus` with just `columns` as its extras, and a problem for each utterance that lacks one."""
    check_names(columns)
    if not columns and not has_extras(corpus):
        return corpus, []
    complete, problems = np.ones(len(corpus), bool), []

    def extras_of(row: int) -> dict[str, Any]:
        utterance = corpus[row]
        try:
            return pick_extras(utterance.extras, utterance.speaker, columns)
        except BadRow as bad:
            advice = " A Corpus has only the columns that load_corpus(..., columns=[...]) was asked for."
            problems.append(Problem(utterance.origin, bad.problem.kind, bad.problem.message + advice))
            complete[row] = False
            return {}

    narrowed = Corpus(utterance._replace(extras=extras_of(row)) for row, utterance in enumerate(corpus))
    return narrowed.with_repeats(corpus.repeats).select(complete), problems


def _named(name: str, cells: Mapping[str, Any]) -> str | float:
    key = name if name in cells else next((key for key in cells if simplify(key) == simplify(name)), None)
    value = None if key is None else cells[key]
    if value is None or value == "":
        hint = did_you_mean(name, cells) if key is None else ""
        raise BadRow("missing column", f"the row has no value for the extra column {name!r}.{hint}")
    if not isinstance(value, str) and not (isinstance(value, int | float) and abs(value) <= _MAX_FLOAT32):
        raise malformed(f"column {name!r}", value, "text or one finite number")
    return value
