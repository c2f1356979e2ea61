"""What `rnnt transcribe` was asked to transcribe: files, the files in folders, and the utterances of corpora."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.problems import origin_files
from rnnt.data.sources import listing
from rnnt.errors import UserError
from rnnt.system import files

STANDARD_INPUT = "-"
_MORE_EXTENSIONS = (".3gp", ".avi", ".m4b", ".m4v", ".mka", ".mkv", ".mov", ".weba")


class Input(NamedTuple):
    """One recording.

    Attributes:
        name: What CTM, a manifest and an output file call it.
        audio: A path, `STANDARD_INPUT`, or a corpus's utterance.
    """

    name: str
    audio: str | Utterance

    def fields(self) -> dict[str, str]:
        """Returns what its JSON object starts with."""
        return {"file": self.audio} if isinstance(self.audio, str) else {"id": self.audio.id}

    def utterance(self) -> Utterance:
        """Returns it as a row of a corpus. A file's duration is left at 0."""
        return Utterance(self.name, files.resolve(self.audio), 0.0, "") if isinstance(self.audio, str) else self.audio


def from_paths(paths: Sequence[str]) -> list[Input]:
    """Lists the given files, and the audio files anywhere below the given folders in sorted order.

    Each is named by its stem, or by its path if two stems are alike.

    Raises:
        UserError: If a folder holds no audio file.
    """
    paths = [each for path in paths for each in _expand(path)]
    stems = ["stdin" if path == STANDARD_INPUT else PurePath(path).stem for path in paths]
    return list(map(Input, stems if len(set(stems)) == len(set(paths)) else paths, paths))


def from_corpus(corpus: Corpus) -> Iterator[Input]:
    """Yields each utterance, named by its id."""
    return (Input(utterance.id, utterance) for utterance in corpus)


def files_of(inputs: Iterable[Input]) -> Iterator[str]:
    """Yields the audio files of the inputs, and the files that their rows were read from."""
    for each in inputs:
        utterance = each.utterance()
        yield from (utterance.audio_filepath, *origin_files([utterance.origin]))


def _is_recording(name: str) -> bool:
    return listing.is_audio(name) or name.lower().endswith(_MORE_EXTENSIONS)


def _expand(path: str) -> list[str]:
    if path == STANDARD_INPUT or not files.is_dir(files.resolve(path)):
        return [path]
    tree = listing.walk(files.resolve(path))
    if found := [os.path.join(folder, name) for folder, names in tree for name in names if _is_recording(name)]:
        return found
    raise UserError(f"{path} holds no audio file. If it is a corpus that lists audio elsewhere, pass --data={path}.")
