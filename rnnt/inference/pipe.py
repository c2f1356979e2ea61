"""Raw 16-bit mono PCM from a pipe."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator

import soundfile

from rnnt.data.audio.samples import BlockConverter
from rnnt.errors import UserError

_CONTAINERS = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"ID3\x03", b"ID3\x04", b"NIST")


def read_pcm(pipe: io.BufferedIOBase) -> Iterator[bytes]:
    """Yields bytes as soon as they arrive."""
    if (head := pipe.read(4)) in _CONTAINERS:
        raise UserError(
            "Standard input holds an audio file with a header, but - stands for raw 16-bit PCM. Give the file's path, "
            "or ask its source for raw samples: `-t raw` for arecord and sox, `-f s16le` for ffmpeg."
        )
    yield head
    yield from iter(lambda: pipe.read1(1 << 16), b"")


@contextlib.contextmanager
def spooled(pipe: io.BufferedIOBase, sample_rate: int) -> Iterator[str]:
    """The path of a temporary audio file with all of the pipe's samples, which may not fit in memory."""
    converter = BlockConverter(sample_rate, sample_rate)
    with tempfile.TemporaryDirectory() as folder:
        with soundfile.SoundFile(path := os.path.join(folder, "input.w64"), "w", sample_rate, 1, "FLOAT") as sound:
            for data in read_pcm(pipe):
                sound.write(converter.convert(data))
        yield path
