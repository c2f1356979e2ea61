"""The audio files in a folder, for the formats that name a clip by its id."""

import os
from collections.abc import Iterable, Iterator

from rnnt.data.audio import reading as audio
from rnnt.data.problems import Problem
from rnnt.system import files

TEXTGRID = ".textgrid"
_TEXT_EXTENSIONS = (".txt", ".lab", TEXTGRID)


def is_audio(name: str) -> bool:
    return name.lower().endswith(audio.EXTENSIONS)


def is_transcript(name: str) -> bool:
    return name.lower().endswith(_TEXT_EXTENSIONS)


def visible_names(folder: str) -> list[str]:
    """The names in a folder, if it exists, without hidden files such as the `._` twins that macOS adds."""
    names = files.list_dir(folder) if files.is_dir(folder) else []
    return [name for name in names if not name.startswith(".") and name != "__MACOSX"]


def audio_by_stem(names: Iterable[str]) -> dict[str, str]:
    """Audio files by their names without extension. Of a clip kept in two formats, the first of `EXTENSIONS`."""
    parts = [(*os.path.splitext(name), name) for name in names if is_audio(name)]
    parts.sort(key=lambda part: audio.EXTENSIONS.index(part[1].lower()), reverse=True)
    return {stem: name for stem, _, name in parts}


def clips_by_id(folder: str) -> dict[str, str]:
    """The relative path of each clip in a folder or in its wavs/, by the clip's name without extension."""
    return {
        stem: prefix + name
        for prefix in ("", "wavs/")
        for stem, name in audio_by_stem(visible_names(os.path.join(folder, prefix) or ".")).items()
    }


def walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder of a tree in sorted order, with the names of its files. Links are followed, but not in circles."""
    real = folder if files.is_remote(folder) else os.path.realpath(folder)
    if real in above:
        return
    names = visible_names(folder)
    # Asking about every clip would cost a request each on remote storage.
    unknown = (name for name in names if not is_audio(name) and not is_transcript(name))
    children = dict.fromkeys(name for name in unknown if files.is_dir(os.path.join(folder, name)))
    yield folder, [name for name in names if name not in children]
    for child in children:
        yield from walk(os.path.join(folder, child), (*above, real))


def untranscribed(path: str, where: str) -> Problem:
    return Problem(path, "missing text", f"this clip has no transcript {where}.")
