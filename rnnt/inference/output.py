"""Where the commands' results go: standard output, or a file for each."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import Any

from rnnt.decoding.transcript import Transcript
from rnnt.errors import UserError
from rnnt.inference.formats import json_line, render, safe_name
from rnnt.system import files


class Output:
    """Writes `count` results in one format, into `folder` if there is one."""

    def __init__(self, format: str, folder: str | None, count: int) -> None:
        if format in ("srt", "vtt") and count > 1 and folder is None:
            raise UserError(f"One {format} file holds one recording, and there are {count:,}. Pass --output_dir=DIR.")
        self._format, self._folder = format, None if folder is None else files.resolve(folder)
        self._shown = Transcript("", ())  # Of a stream that is under way.
        if self._folder is not None:
            files.make_dirs(self._folder)

    def write(self, name: str, fields: Mapping[str, Any], transcript: Transcript) -> None:
        """A final result. `name` serves CTM and the file; `fields` start a JSON object."""
        content = render(transcript, self._format, name, fields)
        if self._folder is not None:
            suffix = "txt" if self._format == "text" else self._format
            files.write(os.path.join(self._folder, f"{safe_name(name)}.{suffix}"), content)
        else:
            self.print(content.removeprefix(self._shown.text) if self._format == "text" else content)
        self._shown = Transcript("", ())

    def write_partial(self, fields: Mapping[str, Any], transcript: Transcript) -> None:
        """What is new in a stream's result: more text on the same line, or an object with the changed words."""
        # The replacement character stands for the first bytes of one that the next token completes.
        if self._folder is not None or transcript.text == self._shown.text or transcript.text.endswith("\ufffd"):
            return
        if self._format == "text":
            self.print(transcript.text.removeprefix(self._shown.text))
        elif self._format == "json":
            first = len(self._shown.words)
            first -= self._shown.words[-1:] != transcript.words[max(first - 1, 0) : first]
            words = [dataclasses.asdict(word) for word in transcript.words[first:]]
            text = " ".join(word["word"] for word in words)
            self.print(json_line({**fields, "partial": True, "first_word": first, "text": text, "words": words}))
        self._shown = transcript

    def write_failure(self, fields: Mapping[str, Any], error: UserError) -> None:
        """Keeps the lines of text and JSON in step with the inputs."""
        if self._folder is None and self._format in ("text", "json"):
            self.print("\n" if self._format == "text" else json_line({**fields, "error": str(error)}))
        self._shown = Transcript("", ())

    @staticmethod
    def print(content: str) -> None:
        """Writes to standard output at once."""
        sys.stdout.write(content)
        sys.stdout.flush()
