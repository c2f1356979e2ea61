"""LJSpeech and its look-alikes: lines of `ID|RAW|NORMALISED` or `ID|TEXT`, no header, and wavs/ID.wav."""

import itertools
import os

from rapidfuzz import fuzz

from rnnt.data import lines
from rnnt.data.problems import Problem
from rnnt.data.scripts import split_words
from rnnt.data.sources import listing
from rnnt.data.sources.rows import Row, Rows
from rnnt.errors import UserError

_SAMPLE = 1000
_LEAST_SIMILARITY = 60


def is_ljspeech(path: str) -> bool:
    _, line = next(lines.stripped_lines(path), (0, ""))
    return line.count("|") in (1, 2) and "\t" not in line.partition("|")[0]


def read_ljspeech(path: str) -> Rows:
    """The text is the last column that has any, so numbers come spelt out where the corpus does that."""
    _refuse_speaker_column(path)
    folder = os.path.dirname(path)
    clips = {
        stem: prefix + name
        for prefix in ("", "wavs/")
        for stem, name in listing.audio_by_stem(listing.visible_names(os.path.join(folder, prefix) or ".")).items()
    }
    width = None
    for number, line in lines.stripped_lines(path):
        origin, (key, *texts) = lines.origin(path, number), [cell.strip() for cell in line.split("|")]
        width = width or len(texts)
        if len(texts) > width:
            yield Problem(origin, "malformed row", "the row has more cells than the first. Remove | from its text.")
        elif not any(texts):
            yield Problem(origin, "missing text", "the row has no text after a |.")
        elif listing.is_audio(key):
            yield Row(origin, key if "/" in key else clips.get(os.path.splitext(key)[0], key), texts[-1] or texts[0])
        else:
            yield Row(origin, clips.get(key, f"wavs/{key}.wav"), texts[-1] or texts[0], key)


def _refuse_speaker_column(path: str) -> None:
    """Some look-alikes end in a speaker, a language or phonemes, which must not be learnt as the transcript."""
    rows = (line.split("|") for _, line in itertools.islice(lines.stripped_lines(path), _SAMPLE))
    pairs = [(row[1].strip(), row[2].strip()) for row in rows if len(row) == 3 and row[2].strip()]
    middles, lasts = ({pair[column] for pair in pairs} for column in (0, 1))
    speaker_first = len(middles) < len(lasts) and all(len(split_words(middle)) < 2 for middle in middles)
    if pairs and not speaker_first and 2 * sum(itertools.starmap(_may_spell_out, pairs)) <= len(pairs):
        middle, last = next(pair for pair in pairs if not _may_spell_out(*pair))
        raise UserError(
            f"{path}: it is unclear which column is the transcript, {middle!r:.60} or {last!r:.60}. "
            "Add a header that names the columns, such as path|text|speaker."
        )


def _may_spell_out(raw: str, normalized: str) -> bool:
    """Whether the second text could be the first with its numbers and abbreviations written out."""
    if any(map(str.isdigit, raw)) and not any(map(str.isdigit, normalized)) and len(normalized) > len(raw):
        return True
    return not raw or fuzz.ratio(raw[:1000], normalized[:1000], processor=str.casefold) >= _LEAST_SIMILARITY
