"""The file that `rnnt evaluate --output` writes, with a JSON line for each utterance; and pairing two of them."""

import dataclasses
import json
from typing import Any, NamedTuple

from rnnt.data.problems import Problem
from rnnt.data.sources.json_rows import json_rows
from rnnt.errors import UserError
from rnnt.scoring.error_rates import Scored
from rnnt.scoring.normalization import scoring_normalizer
from rnnt.scoring.report import count_kinds
from rnnt.system import files

_WRITE_ONE = "Give a file that `rnnt evaluate --output=FILE` wrote."
_NORMALISE_ALIKE = "with the same --normalize, such as --normalize=basic."


def utterance_row(result: Scored, normalization: str = "model") -> dict[str, Any]:
    """Returns the line of one utterance, whose texts went through `normalization`, ready for JSON."""
    alignment = result.alignment
    row = {name: getattr(result, name) for name in ("id", "speaker", "reference", "hypothesis", "loss")}
    row |= {"errors": result.word_errors, **count_kinds(alignment), "alignment": alignment}
    nbest = {"nbest": list(map(dataclasses.asdict, result.nbest))} if result.nbest else {}
    return row | nbest | {"normalization": normalization}


def to_json(value: Any) -> str:
    """Returns a row or a report as one line of JSON, which has no NaN or infinity: such a loss becomes null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), ensure_ascii=False)


class _Line(NamedTuple):
    result: Scored
    normalization: str
    origin: str


def read_pairs(path_a: str, path_b: str) -> list[tuple[Scored, Scored]]:
    """Reads two files of results, and pairs their utterances by id.

    Returns:
        A's and B's result for each utterance, in A's order and without losses.

    Raises:
        UserError: If a file holds no such results, or if the two differ in their utterances, their references or
            their normalisation.
    """
    a, b = _read(path_a), _read(path_b)
    for path, lines, other_path, others in ((path_a, a, path_b, b), (path_b, b, path_a, a)):
        if extra := [key for key in lines if key not in others]:
            raise UserError(
                f"The files do not cover the same utterances: {other_path} lacks {len(extra):,} of the {len(lines):,} "
                f"in {path}, such as {extra[0]!r:.80} ({lines[extra[0]].origin}). "
                "Evaluate both models on the same --data."
            )
    pairs = [(line, b[key]) for key, line in a.items()]
    for first, second in pairs:
        _check_comparable(first, second)
    return [(first.result, second.result) for first, second in pairs]


def _read(path: str) -> dict[str, _Line]:
    if not files.exists(resolved := files.resolve(path)) or files.is_dir(resolved):
        raise UserError(f"There is no file {path}. {_WRITE_ONE}")
    lines: dict[str, _Line] = {}
    for entry in json_rows(resolved):
        if isinstance(entry, Problem):
            raise UserError(f"{entry.origin}: {entry.message} {_WRITE_ONE}")
        line = _parse(*entry)
        if (earlier := lines.setdefault(line.result.id, line)) is not line:
            raise UserError(
                f"{line.origin}: the id {line.result.id!r:.80} is also at {earlier.origin}. "
                "Keep one evaluation in each file."
            )
    if not lines:
        raise UserError(f"{path} is empty. {_WRITE_ONE}")
    return lines


def _parse(origin: str, row: dict[str, Any]) -> _Line:
    row = {"normalization": "model", **row}  # Release 0.1.0 had no other, and did not write it.
    for name in ("reference", "hypothesis", "id", "normalization"):
        if not isinstance(row.get(name), str):
            raise UserError(f'{origin}: the row has no "{name}" as text. {_WRITE_ONE}')
    speaker = None if row.get("speaker") in (None, "") else str(row["speaker"])
    return _Line(Scored(row["id"], speaker, row["reference"], row["hypothesis"], None), row["normalization"], origin)


def _check_comparable(a: _Line, b: _Line) -> None:
    is_same_reference = a.result.reference == b.result.reference
    if a.normalization != b.normalization and not (is_same_reference and _is_basic(a) and _is_basic(b)):
        raise UserError(
            f"The texts were normalised differently: {a.origin} with --normalize={a.normalization}, and {b.origin} "
            f"with --normalize={b.normalization}. Evaluate both models {_NORMALISE_ALIKE}"
        )
    if not is_same_reference:
        raise UserError(
            f"The utterance {a.result.id!r:.80} has two references, so its transcript was changed or was normalised "
            f"differently:\n  {a.origin}: {a.result.reference!r:.200}\n  {b.origin}: {b.result.reference!r:.200}\n"
            f"Evaluate both models on the same --data {_NORMALISE_ALIKE}"
        )


def _is_basic(line: _Line) -> bool:
    """Most models' own normaliser is the basic one, so that "model" and "basic" are two names for it."""
    if line.normalization != "model":
        return line.normalization == "basic"
    normalize = scoring_normalizer("basic", str)
    return normalize(line.result.hypothesis) == line.result.hypothesis
