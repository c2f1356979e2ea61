"""What the two decoders have in common: an open audio file, and the errors that both raise."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from rnnt.data.problems import BadRow

BLOCK_SAMPLES = 1 << 20
"""About how many samples are decoded at a time, over all channels."""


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
    return f"To use what is there, convert it with: ffmpeg -i {shlex.quote(name)} converted.flac"
