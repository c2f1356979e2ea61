"""LibriSpeech: SPEAKER/CHAPTER/ID.flac beside a *.trans.txt with a line `ID TEXT` for each clip."""

import os

from rnnt.data import lines
from rnnt.data.sources import listing
from rnnt.data.sources.rows import Row, Rows


def is_chapter_transcript(name: str) -> bool:
    return name.removesuffix(".gz").endswith(".trans.txt")


def read_chapter(folder: str, names: list[str]) -> Rows:
    """The clips of a folder whose files are `names`."""
    clips = listing.audio_by_stem(names)
    unlisted = dict(clips)
    for name in filter(is_chapter_transcript, names):
        for origin, key, text in lines.keyed_lines(os.path.join(folder, name)):
            unlisted.pop(key, None)
            path = os.path.join(folder, clips.get(key, f"{key}.flac"))
            yield Row(origin, path, text, key, speaker=key.partition("-")[0] if "-" in key else None)
    for name in sorted(unlisted.values()):
        yield listing.untranscribed(os.path.join(folder, name), "in the .trans.txt beside it")
