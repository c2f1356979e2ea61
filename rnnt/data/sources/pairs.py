"""A plain folder: each audio file beside a .txt or .lab of the same name."""

import logging
import os

from rnnt.data import lines
from rnnt.data.problems import Problem
from rnnt.data.sources import listing
from rnnt.data.sources.rows import Row, Rows
from rnnt.errors import UserError

_log = logging.getLogger(__name__)


def read_pairs(folder: str, names: list[str]) -> Rows:
    """The clips of a folder whose files are `names`."""
    clips = listing.audio_by_stem(names)
    texts = {os.path.splitext(name)[0]: name for name in names if listing.is_transcript(name)}
    for stem, name in sorted(clips.items()):
        text = texts.pop(stem, None) or texts.pop(name, None)
        yield _pair(os.path.join(folder, name), text and os.path.join(folder, text))
    if clips and texts:
        _log.warning("%s: %d text files have no audio, such as %s.", folder, len(texts), min(texts.values()))


def read_clip(path: str) -> Rows:
    """One audio file, as a glob names them."""
    folder, name = os.path.split(path)
    names = (os.path.splitext(name)[0] + extension for extension in (".txt", ".TXT", ".lab", ".LAB"))
    yield _pair(path, next(filter(None, (lines.find_file(folder, name) for name in names)), None))


def _pair(audio_path: str, text_path: str | None) -> Row | Problem:
    if not text_path:
        return listing.untranscribed(audio_path, "beside it, in a .txt or .lab of the same name")
    try:
        return Row(text_path, audio_path, " ".join(line for _, line in lines.stripped_lines(text_path)))
    except UserError as error:
        return Problem(audio_path, "malformed row", str(error))
