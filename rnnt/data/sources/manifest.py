"""Reads and writes JSON manifests: ours, NeMo's, and the `metadata.jsonl` of a Hugging Face audio folder."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from rnnt.data import lines, problems
from rnnt.data.corpus import Utterance, plain_value
from rnnt.data.problems import Problem
from rnnt.data.sources.fields import Rows, find_fields, row_from_fields
from rnnt.errors import UserError
from rnnt.system.outputs import writing_through

Entry: TypeAlias = tuple[str, dict[str, Any]] | Problem

_COMMENTS = ("#", "//")
_COMMENT_LINE = re.compile(r"(?<![^\r\n])[ \t]*+(?:#|//)[^\r\n]*")
_NEXT_VALUE = re.compile(r"[^\s,]")
_TOO_DEEP = f"the JSON nests deeper than the limit of {problems.MAX_JSON_DEPTH}."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's own decoder would keep the last of two values in silence."""
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return result


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)


def is_json(path: str) -> bool:
    """Whether a file starts like JSON Lines or like an array of objects, rather than like a table."""
    if _opening(path).startswith("["):
        return re.match(r"\[\s*[\[\]{]", _opening(path)) is not None
    opening = itertools.islice(lines.stripped_lines(path), 3)  # The first line may be the bad one.
    return _first_line(path).startswith("{") or any(line.startswith('{"') for _, line in opening)


def json_rows(path: str) -> Iterator[Entry]:
    """Yields each object with its origin, or a problem for a line that holds none.

    Raises:
        UserError: If a document of several lines is not valid, since its later rows cannot be found.
    """
    if _opening(path).startswith("[") or _first_line(path) == "{":
        return _document_rows(path)
    numbered = lines.stripped_lines(path)
    return (_line_row(lines.origin(path, number), line) for number, line in numbered if not line.startswith(_COMMENTS))


def _opening(path: str) -> str:
    """The start of a file without its comments and white space. An array may be one line, too long to read as such."""
    return _COMMENT_LINE.sub("", lines.read_start(path, 1 << 16)).lstrip()


def _first_line(path: str) -> str:
    return next((line for _, line in lines.stripped_lines(path) if not line.startswith(_COMMENTS)), "")


def _line_row(origin: str, line: str) -> Entry:
    try:
        return _entry(origin, _DECODER.decode(line.removesuffix(",")), line)
    except RecursionError:
        return Problem(origin, "over a limit", _TOO_DEEP)
    except ValueError as error:
        return Problem(origin, "malformed row", f"{_explain(error)} Each line must hold one whole JSON object.")


def _document_rows(path: str) -> Iterator[Entry]:
    """An array, or indented objects as jq prints them. `raw_decode` says where each ends, and so gives its line."""
    text = lines.read_start(path, problems.MAX_JSON_ARRAY_CHARACTERS + 1)
    if len(text) > problems.MAX_JSON_ARRAY_CHARACTERS:
        limit = f"{problems.MAX_JSON_ARRAY_CHARACTERS:,} characters"
        raise UserError(f"{path} is a JSON document over the limit of {limit}. Write it as JSON Lines.")
    lines.check_decoded(path, 1, text)
    text = _COMMENT_LINE.sub("", text)
    in_array = text.lstrip().startswith("[")
    number, start, end = 1, 0, text.index("[") + 1 if in_array else 0
    while found := _NEXT_VALUE.search(text, end):
        if in_array and found[0] == "]" and not _NEXT_VALUE.search(text, found.end()):
            return
        number, start = number + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (RecursionError, ValueError) as error:
            where = lines.origin(path, getattr(error, "lineno", number))
            cause = _TOO_DEEP if isinstance(error, RecursionError) else _explain(error)
            raise UserError(f"{where}: {cause} Correct the file.") from error
        yield _entry(lines.origin(path, number), value, text[start:end])
    if in_array:
        raise UserError(f"{path} ends before its array does, so rows may be lost. Copy it again.")


def _entry(origin: str, value: object, source: str) -> Entry:
    if source.count("{") + source.count("[") > problems.MAX_JSON_DEPTH and _nests_deeper(
        value, problems.MAX_JSON_DEPTH
    ):
        return Problem(origin, "over a limit", _TOO_DEEP)
    if not isinstance(value, dict):
        return Problem(origin, "malformed row", f"a row must be a JSON object, not {source:.60}.")
    return origin, value


def _nests_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return not levels or any(_nests_deeper(child, levels - 1) for child in children)


def _explain(error: ValueError) -> str:
    reason = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"this is not valid JSON ({reason})."


def read_manifest(path: str, require_text: bool) -> Rows:
    for entry in json_rows(path):
        if isinstance(entry, Problem):
            yield entry
        else:
            origin, values = entry
            yield row_from_fields(origin, tuple(values), list(values.values()), values, require_text)


__all__ = ["write_manifest"]

_FIELDS = ("id", "audio_filepath", "duration", "text", "offset", "channel", "speaker")
# Other programs split lines at these too.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def write_manifest(utterances: Iterable[Utterance], path: str) -> None:
    """Writes a JSON Lines manifest, which appears at `path` only once it is whole.

    Args:
        utterances: Each becomes a line with its standard fields, and then its `extras`.
        path: The file to write or replace. Missing folders are made, and a link, a pipe or a device is written through.

    Raises:
        UserError: If an utterance's audio is in a shard or in a Python row, where no manifest can point.
    """
    with writing_through(os.fspath(path)) as file:
        for utterance in utterances:
            file.write(manifest_line(utterance))


def manifest_line(utterance: Utterance) -> bytes:
    """Returns one line of `write_manifest`. An extra never replaces a standard field."""
    if utterance.row_audio or utterance.record:
        place = "a Python or Parquet row" if utterance.row_audio else "a shard"
        raise UserError(
            f"{utterance.origin or utterance.id}: the audio is in {place}, and a manifest can only point to audio "
            "files. Write shards instead, or start from the files."
        )
    fields = {field: value for field in _FIELDS if (value := getattr(utterance, field)) is not None}
    extras = {name: value for name, value in utterance.extras.items() if name not in _FIELDS}
    # An explicit null keeps an extra such as "start" from being read back as the field that goes by that name.
    shadowed = {field: None for field in find_fields(tuple(extras)) if field != "audio" and field not in fields}
    return json_line(fields | shadowed | extras)


def json_line(fields: Mapping[str, object]) -> bytes:
    """Returns an object as a line of UTF-8."""
    line = json.dumps(fields, ensure_ascii=False, default=plain_value)
    return f"{line if line.isascii() else line.translate(_LINE_SEPARATORS)}\n".encode("utf-8", "backslashreplace")
