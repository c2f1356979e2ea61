"""Writes a corpus as a JSON Lines manifest."""

import json
import os
from collections.abc import Iterable, Mapping

from rnnt.data.corpus import Utterance, plain_value
from rnnt.data.sources.rows import find_fields
from rnnt.errors import UserError
from rnnt.system.outputs import writing_through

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
