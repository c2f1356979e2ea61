"""Multilingual LibriSpeech: transcripts.txt with `SPEAKER_BOOK_N<TAB>TEXT`, and audio/SPEAKER/BOOK/ID.flac or .opus."""

import functools
import itertools
import os
import re

from rnnt.data import lines
from rnnt.data.problems import Problem
from rnnt.data.sources import listing
from rnnt.data.sources.locate import absolute
from rnnt.data.sources.rows import Row, Rows
from rnnt.system import files

_ID = re.compile(r"([^\W_]+)_([^\W_]+)_\w+")


def is_mls(path: str) -> bool:
    _, line = next(lines.stripped_lines(path), (0, ""))
    return _ID.fullmatch(line.partition("\t")[0].rstrip()) is not None


def is_mls_folder(folder: str, path: str) -> bool:
    """Whether a folder whose transcripts.txt is `path` is laid out as MLS, even if that file's first lines are bad."""
    first_lines = (line for _, line in itertools.islice(lines.stripped_lines(path), 20))
    books = (
        os.path.join(folder, "audio", *match.groups()) for line in first_lines if (match := _ID.search(line[:200]))
    )
    return is_mls(path) or any(map(files.is_dir, books))


def read_mls(path: str) -> Rows:
    root = absolute(os.path.dirname(path))

    @functools.lru_cache(maxsize=1024)
    def clips(book_folder: str) -> dict[str, str]:
        return listing.audio_by_stem(listing.visible_names(book_folder))

    for origin, key, text in lines.keyed_lines(path):
        if "\t" in text:
            yield Problem(origin, "malformed row", "the row has a further column. Leave only ID<TAB>TEXT.")
        elif parts := _ID.fullmatch(key):
            folder = os.path.join(root, "audio", parts[1], parts[2])
            name = clips(folder).get(key, f"{key}.flac")
            yield Row(origin, os.path.join(folder, name), text, key, speaker=parts[1])
        else:
            yield Problem(origin, "malformed row", f"the id {key!r:.60} is not of the form SPEAKER_BOOK_NUMBER.")
