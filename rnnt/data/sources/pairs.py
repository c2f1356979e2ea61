"""A plain folder: each audio file beside a .txt, .lab or .TextGrid of the same name."""

import logging
import os

from rnnt.data import lines
from rnnt.data.audio import reading as audio
from rnnt.data.problems import Problem
from rnnt.data.sources import listing
from rnnt.data.sources.rows import Row, Rows
from rnnt.data.sources.sidecars import read_sidecar
from rnnt.data.sources.textgrid import read_textgrid
from rnnt.errors import UserError
from rnnt.system import files

_log = logging.getLogger(__name__)
_SPELLINGS = (".txt", ".TXT", ".lab", ".LAB", ".TextGrid", ".textgrid", ".Textgrid")


def read_pairs(folder: str, names: list[str]) -> Rows:
    """The clips of a folder whose files are `names`."""
    clips = listing.audio_by_stem(names)
    ranked = sorted(filter(listing.is_transcript, names), key=lambda name: not _is_textgrid(name))
    texts = {os.path.splitext(name)[0]: name for name in ranked}
    empty = []
    for stem, name in sorted(clips.items()):
        text = texts.pop(stem, None) or texts.pop(name, None)
        for row in _pair(os.path.join(folder, name), text and os.path.join(folder, text)):
            if isinstance(row, Row) and not row.text:
                empty.append(text)
            yield row
    if empty:
        _log.warning("%s: %d text files are empty, such as %s, and mean silence.", folder, len(empty), empty[0])
    if clips and texts:
        _log.warning("%s: %d text files have no audio, such as %s.", folder, len(texts), min(texts.values()))


def read_clip(path: str) -> Rows:
    """One audio file, as a glob names them."""
    folder, name = os.path.split(path)
    names = (os.path.splitext(name)[0] + extension for extension in _SPELLINGS)
    return _pair(path, next(filter(None, (lines.find_file(folder, name) for name in names)), None))


def read_annotated(path: str) -> Rows:
    """The recording that lies beside a TextGrid."""
    stem = os.path.splitext(path)[0]
    candidates = (stem + spelling for extension in audio.EXTENSIONS for spelling in (extension, extension.upper()))
    if (recording := next(filter(files.exists, candidates), None)) is None:
        raise UserError(f"{path} has no recording beside it. Put that there under the same name, as {stem}.wav.")
    return _pair(recording, path)


def _is_textgrid(name: str) -> bool:
    return name.lower().endswith(listing.TEXTGRID)


def _pair(audio_path: str, text_path: str | None) -> Rows:
    if not text_path:
        yield listing.untranscribed(audio_path, "beside it, in a .txt, .lab or .TextGrid of the same name")
        return
    try:
        yield from (read_textgrid if _is_textgrid(text_path) else read_sidecar)(audio_path, text_path)
    except UserError as error:
        yield Problem(audio_path, "malformed row", str(error))
