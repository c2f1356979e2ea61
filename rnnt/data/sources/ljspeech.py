"""LJSpeech and its look-alikes, which have no header and keep their audio in wavs/.

A line is `ID|RAW|NORMALISED`, `ID|TEXT`, or Piper's `ID|SPEAKER|TEXT`.
"""

import itertools
import logging
import os
from collections.abc import Iterator

from rapidfuzz import fuzz

from rnnt.data import lines
from rnnt.data.problems import Problem
from rnnt.data.sources import audio_paths, table
from rnnt.data.sources.fields import Row, Rows
from rnnt.data.text import split_words
from rnnt.errors import UserError

_log = logging.getLogger(__name__)

_SAMPLED_ROWS = 1000
_LEAST_SIMILARITY = 60
_HEADER = "a header that names the columns, such as path|text|speaker"


def is_ljspeech(path: str) -> bool:
    line = next((line for _, line in lines.stripped_lines(path) if not _is_comment(line)), "")
    return "|" in line and line.rstrip("| ").count("|") <= 2 and "\t" not in line.partition("|")[0]


def read_ljspeech(path: str) -> Rows:
    """The text is the last column that has any, so numbers come spelt out where the corpus does that."""
    _check_last_column_is_text(path)
    folder = os.path.dirname(path)
    clips = audio_paths.clips_by_id(folder)
    width = 0
    for number, (key, *texts) in _records(path):
        origin = lines.origin(path, number)
        width = width or min(len(texts), 2)
        if any(texts[width:]):
            yield Problem(origin, "malformed row", "the row has more cells than the first. Remove | from its text.")
        elif not any(texts):
            yield Problem(origin, "missing text", "the row has no text after a |.")
        elif audio_paths.is_audio(key):
            audio = key if "/" in key else clips.get(os.path.splitext(key)[0], key)
            yield Row(origin, audio, _last(texts))
        else:
            yield Row(origin, clips.get(key, f"wavs/{key}.wav"), _last(texts), key)


def _last(texts: list[str]) -> str:
    return next(filter(None, reversed(texts)))


def _is_comment(line: str) -> bool:
    return line.startswith("#") and "|" not in line.rstrip("| \r\n")


def _records(path: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row. Quotes are text, as in LJSpeech itself, unless a CSV writer put them there."""
    is_quoted = lines.first_character(path) == '"' or table.uses_quoting(path, 1, "|")
    split = table.quoted_records if is_quoted else table.plain_records
    for number, cells, raw in split(path, 1, "|"):
        values = [cell.strip() for cell in cells]
        if any(values) and not _is_comment(raw):
            yield number, values


def _check_last_column_is_text(path: str) -> None:
    """Some look-alikes end in a speaker, a language or phonemes, which must not be learnt as the transcript."""
    pairs = {}  # The middle and the last cell, by line.
    for number, row in itertools.islice(_records(path), _SAMPLED_ROWS):
        if len(row) > 2 and row[2] and not any(row[3:]):
            pairs[number] = row[1], row[2]
    unlike = [number for number, pair in pairs.items() if not _may_spell_out(*pair)]
    if not unlike or 2 * len(unlike) < len(pairs):
        return
    where = lines.origin(path, unlike[0])
    middle, last = pairs[unlike[0]]
    middles = {pair[0] for pair in pairs.values()}
    lasts = {pair[1] for pair in pairs.values()}
    middles_are_labels = len(middles) < len(lasts)
    if not middles_are_labels or any(map(_is_phrase, middles)) or not any(map(_is_phrase, lasts)):
        raise UserError(
            f"{where}: it is unclear which column is the transcript, {middle!r:.60} or {last!r:.60}. Add {_HEADER}."
        )
    _log.warning("%s: %.60r is read as text, and %.60r is not. To choose, add %s.", where, last, middle, _HEADER)


def _is_phrase(cell: str) -> bool:
    return len(split_words(cell)) > 1


def _may_spell_out(raw: str, normalized: str) -> bool:
    """Whether the second text could be the first with its numbers and abbreviations written out."""
    if any(map(str.isdigit, raw)) and not any(map(str.isdigit, normalized)) and len(normalized) > len(raw):
        return True
    return not raw or fuzz.ratio(raw[:1000], normalized[:1000], processor=str.casefold) >= _LEAST_SIMILARITY
