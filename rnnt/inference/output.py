"""Where the commands' results go: standard output, or a file for each."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rnnt.data.audio.reading import read_header
from rnnt.data.corpus import Utterance
from rnnt.decoding.transcript import Transcript, Word, join_words
from rnnt.errors import UserError
from rnnt.inference.formats import json_line, render, safe_name
from rnnt.inference.inputs import Input
from rnnt.system import files
from rnnt.system.outputs import STANDARD_OUTPUT, Outputs

_SUFFIXES = {"text": "txt", "textgrid": "TextGrid"}


@dataclasses.dataclass
class _Live:
    """What has been printed of a stream that is under way."""

    shown: Transcript = dataclasses.field(default_factory=lambda: Transcript("", ()))
    """Of its current utterance."""
    words: int = 0
    """Of those before."""
    characters: int = 0


class Output:
    """Writes `count` results in one format: to standard output, or through `outputs` into `folder` if there is one."""

    def __init__(self, format: str, folder: str | None, count: int, outputs: Outputs | None = None) -> None:
        self._format = format
        self._folder = None if folder is None or folder == STANDARD_OUTPUT else files.resolve(folder)
        if self._format in ("srt", "vtt", "textgrid") and count > 1 and self._folder is None:
            raise UserError(
                f"One {self._format} file holds one recording, and there are {count:,}. Pass --output_dir=DIR."
            )
        if self._folder is not None and files.exists(self._folder) and not files.is_dir(self._folder):
            raise UserError(f"--output_dir is {self._folder}, which is no folder. Give a folder, or leave it out.")
        self._outputs = outputs or Outputs("transcribe")
        self._live = _Live()
        if self._folder is not None:
            files.make_dirs(self._folder)

    def checked(self, inputs: Iterable[Input]) -> Iterable[Input]:
        """Refuses the files that may not be replaced, and returns the inputs in the order to work in.

        A file without a receipt may be an earlier result, which only the new one can show. Its recording comes first,
        so that a refusal comes early. A text beside its recording is taken for that recording's transcript.
        """
        return inputs if self._folder is None else sorted(inputs, key=self._check)

    def _check(self, each: Input) -> bool:
        path, audio = self._path(each.name), each.utterance().audio_filepath
        is_sidecar = files.real_path(path) == files.real_path(os.path.splitext(audio)[0] + ".txt")
        return self._outputs.check(path, may_be_same=lambda start: not is_sidecar)

    def _path(self, name: str) -> str:
        assert self._folder is not None
        return os.path.join(self._folder, f"{safe_name(name)}.{_SUFFIXES.get(self._format, self._format)}")

    def write(
        self, name: str, fields: Mapping[str, Any], transcript: Transcript, audio: Utterance | None = None
    ) -> None:
        """A final result. `name` serves CTM and the file, `fields` start JSON, and a TextGrid spans `audio`."""
        seconds = _seconds(audio) if audio and self._format == "textgrid" else 0.0
        content = render(transcript, self._format, name, fields, seconds)
        if self._folder is not None:
            self._outputs.write(self._path(name), content)
        else:
            self.print(content[self._live.characters :] if self._format == "text" else content)
        self._live = _Live()

    def write_partial(self, fields: Mapping[str, Any], transcript: Transcript) -> None:
        """What is new in a stream's utterance: more text on the same line, or an object with the changed words."""
        live = self._live
        # The replacement character stands for the first bytes of one that the next token completes.
        if self._folder is not None or transcript.text == live.shown.text or transcript.text.endswith("\ufffd"):
            return
        if self._format == "text":
            self._extend_line(transcript)
        elif self._format == "json":
            pairs = itertools.zip_longest(live.shown.words, transcript.words)
            first = next(place for place, (old, new) in enumerate(pairs) if old != new)
            self._print_words({**fields, "partial": True}, live.words + first, transcript.words[first:])
        live.shown = transcript

    def write_utterance(self, fields: Mapping[str, Any], utterance: Transcript) -> None:
        """The end of a stream's utterance. Later calls of `write_partial` are about the next."""
        if self._folder is None and self._format == "text":
            self._extend_line(utterance)
        elif self._folder is None and self._format == "json":
            self._print_words({**fields, "partial": True, "endpoint": True}, self._live.words, utterance.words)
        self._live = _Live(words=self._live.words + len(utterance.words), characters=self._live.characters)

    def _extend_line(self, utterance: Transcript) -> None:
        live = self._live
        separator = utterance.words[0].separator if live.words and not live.shown.text else ""
        self.print(new := separator + utterance.text.removeprefix(live.shown.text))
        live.characters += len(new)

    def _print_words(self, fields: Mapping[str, Any], first: int, words: Sequence[Word]) -> None:
        listed = [dataclasses.asdict(word) for word in words]
        self.print(json_line({**fields, "first_word": first, "text": join_words(words), "words": listed}))

    def write_failure(self, fields: Mapping[str, Any], error: UserError) -> None:
        """Keeps the lines of text and JSON in step with the inputs."""
        if self._folder is None and self._format in ("text", "json"):
            self.print("\n" if self._format == "text" else json_line({**fields, "error": str(error)}))
        self._live = _Live()

    @staticmethod
    def print(content: str) -> None:
        """Writes to standard output at once."""
        sys.stdout.write(content)
        sys.stdout.flush()


def _seconds(audio: Utterance) -> float:
    """The length of an utterance or a file. It is 0 for a file without samples, and for a pipe, which is gone."""
    if audio.duration or not (files.is_remote(audio.audio_filepath) or os.path.isfile(audio.audio_filepath)):
        return audio.duration
    try:
        return read_header(audio.audio_filepath).seconds
    except UserError:
        return 0.0
