"""The objects of a JSON Lines file, or of a JSON document that lists them."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

from rnnt.data import limits, lines
from rnnt.data.problems import Problem
from rnnt.errors import UserError

Objects: TypeAlias = Iterator[tuple[str, dict[str, Any]] | Problem]

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_SEPARATORS = re.compile(r"[\s,]*")
_COMMENTS = ("#", "//")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's own decoder would keep the last of two values in silence."""
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return result


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)


def is_json(path: str) -> bool:
    if lines.first_character(path) == "[":
        with lines.open_text(path) as file:
            return re.match(r"\s*\[\s*[\[\]{]", file.read(1 << 16)) is not None
    opening = itertools.islice(lines.stripped_lines(path), 3)  # The first line may be the bad one.
    return _first_line(path).startswith("{") or any(line.startswith('{"') for _, line in opening)


def json_objects(path: str) -> Objects:
    """Each object with its origin. A bad line of JSON Lines is a problem; a bad document is an error."""
    if lines.first_character(path) == "[" or _first_line(path) == "{":
        yield from _document(path)
        return
    for number, line in lines.stripped_lines(path):
        if not line.startswith(_COMMENTS):
            yield _line(lines.origin(path, number), line)


def _first_line(path: str) -> str:
    return next((line for _, line in lines.stripped_lines(path) if not line.startswith(_COMMENTS)), "")


def _line(origin: str, line: str) -> tuple[str, dict[str, Any]] | Problem:
    if _is_too_deep(line):
        return Problem(origin, "over a limit", f"the JSON nests deeper than the limit of {limits.MAX_JSON_DEPTH}.")
    try:
        return _entry(origin, _DECODER.decode(line.removesuffix(",")))
    except ValueError as error:
        return Problem(origin, "malformed row", f"{_explain(error)} Each line must hold one whole JSON object.")


def _document(path: str) -> Objects:
    """Walks an array, or indented objects one after another, so that each object keeps its line number."""
    text = _read_document(path)
    in_array = text.lstrip().startswith("[")
    position = text.index("[") + 1 if in_array else 0
    number, counted = 1, 0
    while (position := _skip_separators(text, position)) < len(text):
        if in_array and text[position] == "]" and _skip_separators(text, position + 1) == len(text):
            return
        number, counted = number + text.count("\n", counted, position), position
        try:
            value, position = _DECODER.raw_decode(text, position)
        except ValueError as error:
            where = lines.origin(path, getattr(error, "lineno", number))
            raise UserError(f"{where}: {_explain(error)} Correct the file.") from error
        yield _entry(lines.origin(path, number), value)
    if in_array:
        raise UserError(f"{path} ends before its array does, so rows may be lost. Copy it again.")


def _read_document(path: str) -> str:
    with lines.open_text(path) as file:
        text = file.read(limits.MAX_JSON_ARRAY_CHARACTERS + 1)
    if len(text) > limits.MAX_JSON_ARRAY_CHARACTERS:
        limit = f"{limits.MAX_JSON_ARRAY_CHARACTERS:,} characters"
        raise UserError(f"{path} is a JSON document over the limit of {limit}. Write it as JSON Lines.")
    lines.check_decoded(path, 1, text)
    if _is_too_deep(text):
        raise UserError(f"{path} nests deeper than the limit of {limits.MAX_JSON_DEPTH}. Write one object a row.")
    return text


def _skip_separators(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position


def _entry(origin: str, value: object) -> tuple[str, dict[str, Any]] | Problem:
    if isinstance(value, dict):
        return origin, value
    return Problem(origin, "malformed row", f"a row must be a JSON object, not {json.dumps(value):.60}.")


def _explain(error: ValueError) -> str:
    reason = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"this is not valid JSON ({reason})."


def _is_too_deep(text: str) -> bool:
    if text.count("{") + text.count("[") <= limits.MAX_JSON_DEPTH:
        return False
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > limits.MAX_JSON_DEPTH:
            return True
    return False
