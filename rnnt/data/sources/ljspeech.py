"""LJSpeech and its look-alikes: lines of `ID|RAW|NORMALISED` or `ID|TEXT`, no header, and wavs/ID.wav."""

import itertools
import os

from rnnt.data import lines
from rnnt.data.problems import Problem
from rnnt.data.sources import listing
from rnnt.data.sources.rows import Row, Rows
from rnnt.errors import UserError

_SPEAKER_SAMPLE = 20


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
    """Some look-alikes end in a speaker, which must not be learnt as the transcript."""
    rows = (line.split("|") for _, line in itertools.islice(lines.stripped_lines(path), _SPEAKER_SAMPLE))
    pairs = [(row[1].split(), row[2].split()) for row in rows if len(row) == 3 and row[2].strip()]
    if all(len(last) == 1 for _, last in pairs) and any(len(middle) > 2 for middle, _ in pairs):
        raise UserError(
            f"{path}: the third column does not look like a normalised transcript. "
            "Add a header that names the columns, such as path|text|speaker."
        )
