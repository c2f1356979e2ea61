"""Reads hotwords from a file as people write it, or from a list."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rnnt.data.lines import lines_of_named_file, origin
from rnnt.data.sources import cells
from rnnt.data.tokenizers import WORD_START
from rnnt.errors import UserError
from rnnt.system import files

Hotwords = str | os.PathLike[str] | Sequence[str]
"""The path of a file of phrases, or the phrases themselves. A phrase may end in its own weight, as in "Paris :3"."""

MAX_CHARACTERS = 200
MAX_WEIGHT = 100

_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,．]\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
_COLON = re.compile("[:：]")
_CELL = re.compile(
    r"""\ *+ (?: "(?P<quoted>(?:[^"]|"")*+)" \ *+ (?P<after>[:：]\ *[-+\d.]+\ *)? (?=[,;|\t，；、\#]|$)
               | (?P<bare>(?:[^,;|\t，；、\#] | (?<=\d),(?=\d) | (?<=[^\s,;|，；、])\#)*+) )
        (?:\#.* | . | $)""",
    re.VERBOSE | re.DOTALL,
)
_LIST_MARKER = re.compile(r"(?:[-*•]|\d{1,4}[.)]) +")
_JSON = re.compile(r"""[\[{]\s*(?:["'{\[]|$)""")
_COLUMNS = (
    re.compile(r"(?:hot[ _-]?|key[ _-]?)?words?|phrases?|terms?|text", re.IGNORECASE),
    re.compile(r"(?:weight|boost|score|bonus)s?", re.IGNORECASE),
)
_TITLE_LINES = 20
_NO_PHRASE = ("//", "```", "sep=")


class Hotword(NamedTuple):
    """A phrase as it was written, where it stands, and its own weight if it has one."""

    origin: str
    text: str
    weight: float | None = None


def list_hotwords(hotwords: Hotwords) -> list[Hotword]:
    """Returns the phrases in order.

    Raises:
        UserError: If the file cannot be read, there is no phrase, or a phrase or a weight is over its limit.
    """
    if isinstance(hotwords, str | os.PathLike):
        source = os.fspath(hotwords)
        listed = list(_read_file(source))
    else:
        source = "The list of hotwords"
        listed = [_hotword(f"hotwords[{i}]", phrase) for i, phrase in enumerate(hotwords)]
    if not listed:
        raise UserError(f"{source} is empty. Give at least one phrase, or leave the hotwords out.")
    return listed


def _read_file(path: str) -> Iterator[Hotword]:
    """A table, if a header names a phrase and a weight. Otherwise a list."""
    for number, line in itertools.islice(lines_of_named_file(path), _TITLE_LINES):
        for delimiter in cells.DELIMITERS:
            names = cells.split_line(line, delimiter)
            if not line.startswith("#") and all(any(map(known.fullmatch, names)) for known in _COLUMNS):
                return _read_table(path, number, delimiter)
    return _read_list(path)


def _read_table(path: str, header_line: int, delimiter: str) -> Iterator[Hotword]:
    records = cells.quoted_records(files.resolve(path), header_line, delimiter)
    names = [name.strip() for name in next(records).cells]
    columns = [next((i for i, name in enumerate(names) if known.fullmatch(name)), 0) for known in _COLUMNS]
    for number, padded, raw in records:
        where, values = origin(path, number), [cell.strip() for cell in padded]
        if not any(values) or values == names or raw.lstrip().startswith(("#", *_NO_PHRASE)):
            continue
        if any(values[len(names) :]):
            raise UserError(
                f"{where}: the row has more cells than the header. Put a cell with {delimiter!r} in quotes."
            )
        phrase, weight = (values[column] if column < len(values) else "" for column in columns)
        if weight and not _NUMBER.fullmatch(weight):
            raise UserError(f"{where}: the weight {weight!r:.60} is not a number. Correct it, or leave it empty.")
        hotword = _hotword(where, phrase)
        yield hotword._replace(weight=_weight(where, weight)) if weight else hotword


def _read_list(path: str) -> Iterator[Hotword]:
    for number, line in lines_of_named_file(path):
        where = origin(path, number)
        if _JSON.match(line):
            raise UserError(
                f"{where}: this looks like JSON. Write a phrase on each line, with any weight as in `a :3`."
            )
        if not line.startswith(_NO_PHRASE):
            yield from _read_line(where, line[marker.end() :] if (marker := _LIST_MARKER.match(line)) else line)


def _read_line(where: str, line: str) -> list[Hotword]:
    """A cell that is only a number is the weight of the phrase before it."""
    found: list[Hotword] = []
    for match in _CELL.finditer(line):
        quoted = match["quoted"] is not None
        cell = (f"{match['quoted']} {match['after'] or ''}".replace('""', '"') if quoted else match["bare"]).strip()
        if found and found[-1].weight is None and _NUMBER.fullmatch(number := cell.lstrip(":： ")):
            found[-1] = found[-1]._replace(weight=_weight(where, number))
        elif cell:
            found.append(_hotword(where, cell))
    return found


def _hotword(where: str, text: object) -> Hotword:
    if not isinstance(text, str):
        raise UserError(f"{where}: {text!r:.60} is not text. Give a phrase, with any weight as in 'Paris :3'.")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{where}: {text[:40]!r}... is over the limit of {MAX_CHARACTERS} characters. Shorten it.")
    weight = None
    if colons := list(_COLON.finditer(text)):
        phrase, last = text[: colons[-1].start()], text[colons[-1].end() :]
        is_clock = phrase[-1:].isdigit() and re.fullmatch(r"\d\d", last)
        if _NUMBER.fullmatch(last.strip()) and not is_clock:
            text, weight = phrase, _weight(where, last)
        elif phrase.endswith(" ") and not last.startswith(" "):
            raise UserError(f"{where}: the weight {last!r} is not a number. Write it as in `Paris :3.5`.")
    if WORD_START in text:  # Split into pieces already, as older lists for sherpa-onnx are.
        text = text.replace(" ", "").replace(WORD_START, " ")
    return Hotword(where, text.strip(), weight)


def _weight(where: str, number: str) -> float:
    if not 0 <= (weight := float(unicodedata.normalize("NFKC", number).replace(",", "."))) <= MAX_WEIGHT:
        raise UserError(
            f"{where}: the weight {number.strip():.20} is not from 0 to {MAX_WEIGHT}. "
            "If the number belongs to the phrase, put only a space before it."
        )
    return weight
