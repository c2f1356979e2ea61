"""What the two decoders have in common: an open audio file, and the errors that both raise."""

import os
import shlex
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from rnnt.data.problems import BadRow, Warn

BLOCK_SAMPLES = 1 << 20
"""About how many samples are decoded at a time, over all channels."""

_SEARCHED_BYTES = 1 << 24  # An MP4's index, which may follow its audio, is smaller.


class NamedFile(NamedTuple):
    """A file that messages call by another name than its path, such as a copy of standard input."""

    path: str
    name: str


Source = str | bytes | NamedFile
"""The path or the content of an audio file."""


class Sound(Protocol):
    """An open audio file, for one thread. A frame is one sample of each channel.

    Attributes:
        name: What messages call it.
        rate: Frames a second.
    """

    name: str
    rate: int
    channels: int

    @property
    def frames(self) -> int:
        """Its length, which may take a pass over the file. A lossy codec's may be off by `DURATION_TOLERANCE`."""

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Yields [frames, channels] float32 from frame `start` to `stop`, or to the end if that comes first."""


def truncated(name: str) -> BadRow:
    """The error for a file that ends early."""
    return BadRow("truncated audio", f"{name} is truncated: its end is missing. Copy it again. {keep_the_rest(name)}")


def keep_the_rest(name: str) -> str:
    """The advice for a damaged file of which there is no better copy."""
    return f"To use what is there, convert it with: ffmpeg -i {in_command(name)} converted.flac"


def in_command(name: str) -> str:
    """A file's name as a word of an advised command. Bytes, a pipe and a remote file must first be saved as FILE."""
    return shlex.quote(name) if os.path.isfile(name) else "FILE"


def warn_if_joined(file: BinaryIO, signature_bytes: int, position: int, name: str, warn: Warn) -> None:
    """Warns if a file's first bytes come again soon after `position`, near which its audio ends."""
    file.seek(0)
    signature = file.read(signature_bytes)
    file.seek(max(position, signature_bytes))
    if signature in file.read(_SEARCHED_BYTES):
        warn("unread audio", f"{name} is several files joined, and only the first is read. Give each on its own.")
