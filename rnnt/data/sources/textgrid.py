"""Praat's TextGrid beside a recording: a tier of utterances for each speaker, or a tier of words."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from praatio.utilities import errors, textgrid_io

from rnnt.data import limits, lines
from rnnt.data.problems import BadRow, Problem
from rnnt.data.scripts import without_optional_spaces
from rnnt.data.sources import rows
from rnnt.data.sources.overlaps import without_overlaps
from rnnt.data.sources.rows import Row, Rows
from rnnt.errors import UserError

_KINDS = {
    "utterances": r"utterances?|utts?|sentences?|phrases?|segments?|text|transcripts?|transcriptions?|ort|ortho\w*",
    "words": r"words?|ort-mau",
    "other": r"phones?|phonemes?|phonetic|syllables?|tones?|mau|kan|translations?|gloss(?:es)?|notes?|comments?",
}
_TIER_NAME = re.compile(
    r"(?:(?P<speaker>.*?)(?: - |[ _.-]))??(?:{})".format("|".join(f"(?P<{kind}>{x})" for kind, x in _KINDS.items())),
    re.IGNORECASE,
)
_SILENCE = ("", "sil", "sp", "<sil>", "<eps>", "<p:>")
_LONGEST_SECONDS = 20.0
_TIER_COUNT = re.compile(r"<exists>\s+(?:size *= *)?(\d{1,9})")
_INTERVAL_COUNT = re.compile(
    r'"IntervalTier"\s+(?:name *= *)?".*"\s+(?:xmin *= *)?(\S+)\s+(?:xmax *= *)?\S+\s+'
    r"(?:intervals: *size *= *)?(\d{1,9})"
)


class _Interval(NamedTuple):
    start: float
    end: float
    text: str
    number: int


class _Tier(NamedTuple):
    name: str
    kind: str
    speaker: str | None
    intervals: list[_Interval]


def read_textgrid(audio_path: str, path: str) -> Rows:
    """A row for each labelled interval of the tiers that hold utterances.

    Those are the tiers named so, or else the tiers of words, whose words are joined. Without either, each tier is a
    speaker's, as for the Montreal Forced Aligner.

    Raises:
        UserError: If the file is no TextGrid in one of Praat's text forms, or is incomplete.
    """
    tiers = [tier for tier in _read_tiers(path) if tier.intervals]
    kind = next((kind for kind in ("utterances", "words", "speaker") if any(t.kind == kind for t in tiers)), None)
    if kind is None:
        raise UserError(f"{path} has no interval tier with utterances or words. Name such a tier `utterances`.")
    found = [row for tier in tiers if tier.kind == kind for row in _rows(audio_path, path, tier)]
    return without_overlaps(found.__iter__)


def _rows(audio_path: str, path: str, tier: _Tier) -> Rows:
    for start, end, text, number in _utterances(tier.intervals) if tier.kind == "words" else tier.intervals:
        origin = f"{path}, tier {tier.name!r}, interval {number}"
        try:
            duration = rows.length(start, end)
            yield Row(origin, audio_path, text, None, duration, rows.seconds(start, "start"), speaker=tier.speaker)
        except BadRow as bad:
            yield Problem(origin, bad.problem.kind, bad.problem.message)


def _utterances(words: list[_Interval]) -> Iterator[_Interval]:
    """Joins words into utterances of up to 20 s. A longer stretch is cut at its longest pause after 10 s."""
    start = 0
    while start < len(words):
        stop, limit = start + 1, words[start].start + _LONGEST_SECONDS
        while stop < len(words) and words[stop].end <= limit:
            stop += 1
        if stop < len(words):
            late = [i for i in range(start + 1, stop) if words[i].start > limit - _LONGEST_SECONDS / 2]
            stop = max([stop, *late], key=lambda i: words[i].start - words[i - 1].end)
        text = without_optional_spaces(" ".join(word.text for word in words[start:stop]))
        yield _Interval(words[start].start, words[stop - 1].end, text, words[start].number)
        start = stop


def _read_tiers(path: str) -> list[_Tier]:
    content = lines.read_start(path, limits.MAX_JSON_ARRAY_CHARACTERS)
    lines.check_decoded(path, 1, content)
    content = (
        "\n".join(filter(str.strip, re.split(r"[\r\n]+", content))).replace('"TextGrid"', '"TextGrid"\n', 1) + "\n"
    )
    advice = 'Open it in Praat, and choose "Save as text file".'
    try:
        parsed = textgrid_io.parseTextgridStr(content, includeEmptyIntervals=True)["tiers"]
        tiers = [_tier(tier["name"], tier["entries"]) for tier in parsed if tier["class"] == "IntervalTier"]
    except (errors.PraatioException, ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a TextGrid in a text form that can be read. {advice}") from error
    # praatio stops at a damaged interval without a word, and drops the sign of a negative time.
    headers = _INTERVAL_COUNT.findall(content)
    sizes = [len(tier["entries"]) for tier in parsed if tier["class"] == "IntervalTier"]
    if sizes != [int(size) for _, size in headers] or _TIER_COUNT.findall(content)[:1] != [str(len(parsed))]:
        raise UserError(f"{path} does not hold the tiers and intervals that it announces, so it is damaged. {advice}")
    if any(re.match(r"-[0.]*[1-9]", start) for start, _ in headers):
        raise UserError(f"{path} starts before 0 s, where no recording does. Shift its times in Praat.")
    return tiers


def _tier(name: str, entries: list[tuple[str, str, str]]) -> _Tier:
    numbered = zip(entries, itertools.count(1))
    intervals = [_Interval(float(start), float(end), " ".join(text.split()), i) for (start, end, text), i in numbered]
    intervals = [interval for interval in intervals if interval.text not in _SILENCE]
    if not (match := _TIER_NAME.fullmatch(name.strip()[:200])):
        return _Tier(name, "speaker", name or None, intervals)
    kind = next(kind for kind in _KINDS if match[kind])
    if kind == "words" and 2 * sum(" " in interval.text for interval in intervals) >= len(intervals):
        kind = "utterances"
    return _Tier(name, kind, match["speaker"], intervals)
