"""The text file beside a clip: its transcript, or its segments with their times."""

import re

from rnnt.data import lines
from rnnt.data.problems import BadRow, Problem
from rnnt.data.sources import rows
from rnnt.data.sources.overlaps import without_overlaps
from rnnt.data.sources.rows import Row, Rows

_SECONDS = r"\d{1,9}(?:[.,]\d+)?"
_DECIMAL = r"\d{1,9}\.\d+"
_CLOCK = r"(?:\d{1,3}:)?\d{1,3}:\d\d(?:[.,]\d+)?"
_TIME = f"({_CLOCK}|{_SECONDS})"
_AUDACITY = re.compile(rf"{_TIME} *\t *{_TIME}(?: *\t(.*))?")
_WHISPER = re.compile(rf"\[{_TIME}s? *--?> *{_TIME}s?\](.*)")
_SPACED = re.compile(rf"({_DECIMAL}) +({_DECIMAL})(?: +(.*))?")
_COUNTED = re.compile(r"(\d{1,12})\s+(\d{1,12})\s+(.*)")
_STAMPED = re.compile(rf"[\[(]{_CLOCK}[\])]|{_CLOCK} *--?>? *{_CLOCK}|{_DECIMAL}[ ,;]+{_DECIMAL}\b|{_TIME} *\t|<\|\d")
_TIME_CELLS = re.compile(rf'(?<![^\t"]){_TIME}(?:[eE][+-]?\d+)?"? *\t *"?{_TIME}')  # In any column, as ELAN exports.
_TIME_WITHIN = re.compile(
    rf'(?<![\d.])(?:{_DECIMAL}[" ,;|]+{_DECIMAL}|{_CLOCK}[" ,;|>-]+{_CLOCK})|^[\[(<]\|?{_DECIMAL}'
)
_FEWEST_SAMPLES = 1000
_ADVICE = "Leave only the words, or write each line as START<TAB>END<TAB>TEXT in seconds."


def read_sidecar(audio_path: str, path: str) -> Rows:
    """One row for a plain transcript or TIMIT's, and one for each of Audacity's labels or Whisper's timed lines.

    Raises:
        UserError: If the file is not text.
    """
    # Audacity gives a label's range of frequencies on a line of its own.
    numbered = [(number, line) for number, line in lines.stripped_lines(path) if not line.startswith("\\\t")]
    texts = [line for _, line in numbered]
    counted = [match for line in texts if (match := _COUNTED.fullmatch(line))]
    whole_numbers = len(counted) == len(texts) and any(int(match[2]) >= _FEWEST_SAMPLES for match in counted)
    if whole_numbers and len(texts) == 1 and int(counted[0][1]) == 0:
        yield Row(path, audio_path, counted[0][3], duration=int(counted[0][2]), offset=0.0, in_samples=True)
    elif whole_numbers and (len(texts) > 1 or "\t" in texts[0]):
        unit = "samples, milliseconds or HTK's units"
        yield Problem(path, "malformed row", f"each line starts with two numbers, which may be {unit}. {_ADVICE}")
    elif pattern := _timed_form(texts):
        segments = [_segment(lines.origin(path, number), audio_path, pattern, line) for number, line in numbered]
        yield from without_overlaps(segments.__iter__)
    elif number := _stamped_line(numbered):
        where = lines.origin(path, number)
        yield Problem(
            where, "malformed row", f"the line seems to hold a time, which would be learnt as words. {_ADVICE}"
        )
    else:
        yield Row(path, audio_path, " ".join(texts))


def _timed_form(texts: list[str]) -> re.Pattern[str] | None:
    """A single line that starts with two numbers and no tab might be a sentence."""
    patterns = [_AUDACITY, _WHISPER, _SPACED] if len(texts) > 1 else [_AUDACITY, _WHISPER]
    return next((pattern for pattern in patterns if texts and all(map(pattern.fullmatch, texts))), None)


def _stamped_line(numbered: list[tuple[int, str]]) -> int | None:
    """The number of a line with a time in another form. One sentence may well hold a time of day, or two prices."""
    suspects = []
    for number, line in numbered:
        if _STAMPED.match(line) or _WHISPER.match(line) or _TIME_CELLS.search(line):
            return number
        if re.match(_CLOCK, line) or _TIME_WITHIN.search(line):
            suspects.append(number)
    return suspects[0] if len(suspects) > 1 else None


def _segment(origin: str, audio_path: str, pattern: re.Pattern[str], line: str) -> Row | Problem:
    match = pattern.fullmatch(line)
    assert match is not None
    try:
        start, end = rows.seconds(match[1], "start") or 0.0, rows.seconds(match[2], "end") or 0.0
        duration, text = rows.length(start, end), (match[3] or "").strip()
    except BadRow as bad:
        return bad.at(origin)
    if not text:
        return Problem(origin, "missing text", "the label has no text. Type its words, or remove it.")
    if "\t" in text:
        return Problem(origin, "malformed row", f"the line has a further column, which may not be speech. {_ADVICE}")
    return Row(origin, audio_path, text, duration=duration, offset=start)
