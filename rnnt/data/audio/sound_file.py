"""Audio files that libsndfile decodes, and the damage that it mentions only in its log."""

import io
import os
import re
import shlex
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import soundfile

from rnnt.data import limits
from rnnt.data.audio.samples import check_format
from rnnt.data.audio.sound import BLOCK_SAMPLES, keep_the_rest, truncated
from rnnt.data.problems import BadRow, Warn

_UNKNOWN_FRAMES = (1 << 63) - 1
_CUT_CHUNK = re.compile(r"^\s*(?:data|SSND|riff|Data Size) +: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_CHUNK_BYTES = 0x7FFF0000  # A writer that cannot seek back declares about 2 or 4 GiB.
_RF64_COUNTS = re.compile(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)")
_CUT_OGG = re.compile(r"lacks an end-of-stream|without an End-Of-Stream")
_AFTER_LAST_CHUNK = re.compile(r"Length : (\d+)\n.*Bytes/sec +: (\d+).*marker .*?at position (\d+)", re.DOTALL)


class SoundFile:
    """A `Sound` from libsndfile. Close it after use.

    Raises:
        soundfile.LibsndfileError: If libsndfile does not know the format.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._sound, self.name = _open(file), name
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

    def check(self, warn: Warn) -> None:
        """Raises `BadRow` if the file is cut off or over a limit, and warns if it goes on past its stated end."""
        check_format(self.name, self.rate, self.channels)
        if self._is_cut_off():
            raise truncated(self.name)
        if (seconds := self._unread_seconds()) > limits.DURATION_TOLERANCE:
            warn(
                "unread audio",
                f"{self.name} goes on past the end that its header states, by what would be {seconds:.2f} s. "
                f"If that is audio, get it with: ffmpeg -ignore_length 1 -i {shlex.quote(self.name)} converted.flac",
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

    def _damaged(self, frame: int) -> BadRow:
        where = f"after {frame / self.rate:.2f} s of its {self.frames / self.rate:.2f} s"
        advice = f"Copy it again. {keep_the_rest(self.name)}"
        return BadRow("truncated audio", f"{self.name} is truncated or damaged {where}. {advice}")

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


def _open(file: BinaryIO) -> soundfile.SoundFile:
    try:
        descriptor = file.fileno()
    except io.UnsupportedOperation:
        file.seek(0)
        return soundfile.SoundFile(file)
    # With a descriptor of its own, libsndfile reads without calling back into Python, so threads run in parallel.
    os.lseek(descriptor, 0, os.SEEK_SET)
    return soundfile.SoundFile(os.dup(descriptor))
