"""Audio files that libsndfile decodes, and the damage that it mentions only in its log."""

import io
import os
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
import soundfile

from rnnt.data import limits
from rnnt.data.audio.samples import check_format
from rnnt.data.audio.sound import BLOCK_SAMPLES, in_command, keep_the_rest, truncated, warn_if_joined
from rnnt.data.problems import BadRow, Warn

_UNKNOWN_FRAMES = (1 << 63) - 1
_STOPS_AT_STATED_END = ("AIFF", "AU", "CAF", "FLAC", "RF64")
_READ_AHEAD_BYTES = 1 << 14  # At least what libFLAC has taken from its file and not yet decoded.
_CUT_CHUNK = re.compile(r"^\s*(?:data|SSND|riff|Data Size) +: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_CHUNK_BYTES = 0x7FFF0000  # A writer that cannot seek back declares about 2 or 4 GiB.
_RF64_COUNTS = re.compile(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)")
_CUT_OGG = re.compile(r"lacks an end-of-stream|without an End-Of-Stream")
_AFTER_LAST_CHUNK = re.compile(r"Length : (\d+)\n.*Bytes/sec +: (\d+).*marker .*?at position (\d+)", re.DOTALL)


class SoundFile:
    """A `Sound` from libsndfile. Close it after use.

    Args:
        file: For libsndfile alone.
        name: What messages call it.
        open_again: Gives the same file with a position of its own, and sees to its closing.

    Raises:
        soundfile.LibsndfileError: If libsndfile does not know the format.
    """

    def __init__(self, file: BinaryIO, name: str, warn: Warn, open_again: Callable[[], BinaryIO]) -> None:
        self._sound, self._position = _open(file)
        self.name, self._warn, self._open_again = name, warn, open_again
        self.format: str = self._sound.format
        self.rate: int = self._sound.samplerate
        self.channels: int = self._sound.channels
        self.frames: int = self._sound.frames

    def close(self) -> None:
        self._sound.close()

    def states_length(self) -> bool:
        """False for a file whose writer never came back to its header: a pipe's, or a killed recorder's."""
        return self.frames != _UNKNOWN_FRAMES and bool(self.frames or not self._unread_seconds())

    def has_junk(self) -> bool:
        """Whether an Ogg file goes on after its last whole page."""
        return "Junk after the last page" in self._sound.extra_info

    def check(self) -> None:
        """Raises `BadRow` if the file is cut off or over a limit, and warns if it goes on past its stated end."""
        check_format(self.name, self.rate, self.channels)
        if self._is_cut_off():
            raise truncated(self.name)
        if (seconds := self._unread_seconds()) > limits.DURATION_TOLERANCE:
            self._warn(
                "unread audio",
                f"{self.name} goes on past the end that its header states, by what would be {seconds:.2f} s. "
                f"If that is audio, get it with: ffmpeg -ignore_length 1 -i {in_command(self.name)} converted.flac",
            )

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = self.frames if stop is None else min(stop, self.frames)
        try:
            if 0 < start < stop:
                self._sound.seek(start)
            while start < stop:
                wanted = min(stop - start, BLOCK_SAMPLES // self.channels)
                block = self._sound.read(wanted, dtype="float32", always_2d=True)
                start += len(block)
                if len(block):
                    yield block
                if len(block) < wanted:
                    break
        except soundfile.LibsndfileError as error:
            raise self._damaged(start) from error
        is_lossy = self.format == "OGG" or self._sound.subtype.startswith("MPEG")
        if stop - start > is_lossy * limits.DURATION_TOLERANCE * self.rate:
            raise self._damaged(start)
        if start == self.frames and self.format in _STOPS_AT_STATED_END:
            self._look_past_the_end()

    def _look_past_the_end(self) -> None:
        position, file = self._position(), self._open_again()
        if position < file.seek(0, os.SEEK_END):
            warn_if_joined(file, 4, position - _READ_AHEAD_BYTES * (self.format == "FLAC"), self.name, self._warn)

    def _damaged(self, frame: int) -> BadRow:
        where = f" after {frame / self.rate:.2f} s of its {self.frames / self.rate:.2f} s" if frame else ""
        advice = f"Copy it again. {keep_the_rest(self.name)}"
        return BadRow("truncated audio", f"{self.name} is truncated or damaged{where}. {advice}")

    def _is_cut_off(self) -> bool:
        log = self._sound.extra_info
        if self.format == "OGG":
            return _CUT_OGG.search(log) is not None
        if self.format == "RF64":
            counts = _RF64_COUNTS.search(log)
            return counts is not None and int(counts[1]) < int(counts[2])
        chunk = _CUT_CHUNK.search(log)
        return chunk is not None and int(chunk[2]) + 1 < int(chunk[1]) < _STREAMED_CHUNK_BYTES

    def _unread_seconds(self) -> float:
        """How long the bytes after a WAV file's last chunk would last as samples."""
        found = _AFTER_LAST_CHUNK.match(self._sound.extra_info) if self.format in ("WAV", "WAVEX") else None
        return (int(found[1]) - int(found[3])) / max(int(found[2]), 1) if found else 0.0


def _open(file: BinaryIO) -> tuple[soundfile.SoundFile, Callable[[], int]]:
    """The sound, and a function that tells how far libsndfile has read."""
    try:
        descriptor = file.fileno()
    except io.UnsupportedOperation:
        file.seek(0)
        return soundfile.SoundFile(file), file.tell
    # With a descriptor of its own, libsndfile reads without calling back into Python, so threads run in parallel.
    os.lseek(descriptor, 0, os.SEEK_SET)
    return soundfile.SoundFile(os.dup(descriptor)), lambda: os.lseek(descriptor, 0, os.SEEK_CUR)
