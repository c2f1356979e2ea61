"""Divides a corpus by one of its columns, to score each part by itself."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from rnnt.data.corpus import Corpus
from rnnt.data.sources.rows import names_of_field, simplify
from rnnt.errors import UserError, did_you_mean
from rnnt.scoring.error_rates import Scored, summarize

NO_VALUE = "(none)"
"""The group of the utterances whose cell is missing or empty."""


def groups_of(corpus: Corpus, column: str) -> dict[str, str]:
    """Returns each utterance's value in a column, as text, by the utterance's id.

    Args:
        corpus: Loaded with `columns=None`, so that it has every extra column.
        column: "speaker" or an extra column. Letter case and punctuation in the name do not matter.

    Raises:
        UserError: If no utterance has a value there.
    """
    is_speaker = bool(names_of_field("speaker", [column]))
    groups: dict[str, str] = {}
    filled: set[str] = set()
    for utterance in corpus:
        cells = {"speaker": utterance.speaker, **utterance.extras}
        cells = {name: value for name, value in cells.items() if value not in (None, "")}
        filled |= cells.keys()
        alike = (name for name in cells if simplify(name) == simplify(column))
        key = column if column in cells else next(alike, "speaker" if is_speaker else column)
        groups[utterance.id] = _as_text(cells.get(key, NO_VALUE))
    if set(groups.values()) == {NO_VALUE}:
        others = (
            f" Choose one of {', '.join(sorted(filled)):.500}." if filled else " Add that column, or leave --by out."
        )
        raise UserError(f"--by: the corpus has no extra column {column!r}.{did_you_mean(column, filled) or others}")
    return groups


def score_groups(results: Iterable[Scored], groups: Mapping[str, str | None]) -> dict[str, dict[str, float]]:
    """Returns what `summarize` gives for each group, the worst first.

    Args:
        results: Those whose group is None are left out.
        groups: The group of each utterance, by its id.
    """
    members = defaultdict(list)
    for result in results:
        if (group := groups[result.id]) is not None:
            members[group].append(result)
    scores = {group: summarize(part) for group, part in members.items()}
    return dict(sorted(scores.items(), key=lambda item: -item[1]["wer"]))


def _as_text(value: Any) -> str:
    """A table's 7 is read as 7.0."""
    plain = int(value) if isinstance(value, float) and value.is_integer() else value
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
