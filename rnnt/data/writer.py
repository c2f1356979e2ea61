"""Writes a corpus as a JSON Lines manifest."""

import json
import os
from collections.abc import Iterable, Mapping

from rnnt.data.corpus import Utterance
from rnnt.system import files

__all__ = ["write_manifest"]

_FIELDS = ("id", "audio_filepath", "duration", "text", "offset", "channel", "speaker")
# Other programs split lines at these too.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def write_manifest(utterances: Iterable[Utterance], path: str) -> None:
    """Writes a manifest that appears at `path` only once it is whole."""
    if folder := os.path.dirname(path):
        files.make_dirs(folder)
    with files.replacing(path) as file:
        for utterance in utterances:
            file.write(manifest_line(utterance))


def manifest_line(utterance: Utterance) -> bytes:
    return json_line({field: getattr(utterance, field) for field in _FIELDS})


def json_line(fields: Mapping[str, object]) -> bytes:
    """The fields that are not None, as a line of UTF-8."""
    line = json.dumps({name: value for name, value in fields.items() if value is not None}, ensure_ascii=False)
    return f"{line if line.isascii() else line.translate(_LINE_SEPARATORS)}\n".encode("utf-8", "backslashreplace")
