"""Audio from a pipe: a file in any format that is read from a path, or else raw 16-bit mono PCM."""

import contextlib
import io
import itertools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import av
import numpy as np
import soundfile

from rnnt.data.audio.decoders import Decoder, NamedFile, audio_track, open_container
from rnnt.data.audio.read import read_blocks, resampled
from rnnt.data.audio.samples import BlockConverter, Mixer
from rnnt.data.problems import Warn, log_once
from rnnt.errors import UserError

_log = logging.getLogger(__name__)


_SIGNATURE = re.compile(
    rb"RIF[FX]|RF64|riff|fLaC|OggS|ID3[\x02-\x04]|NIST|FORM|caff|\.snd|#!AMR|FLV\x01"
    rb"|\x1aE\xdf\xa3|0&\xb2u|....(ftyp|moov)",
    re.DOTALL,
)
# MP3, AAC and MPEG-TS have no signature, and start with bytes that may as well be a raw sample.
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf0-\xf5\xf8-\xfd]|G@")
_PROBE_BYTES = 1 << 13
_PROBE_PACKETS = 4
_LIVE_BLOCK_SAMPLES = 512
_STOPS_AT_STATED_END = ("aiff", "w64", "wav")
_TAG_BYTES = 1 << 13  # More than that after the last sample is hardly a tag.


class Pipe(io.RawIOBase):
    """A stream that can be read once. Making it waits for the first bytes, which show what it holds.

    Args:
        stream: Standard input, or a named pipe.
        name: What messages call it.
        raw_rate: The sample rate in hertz, should it hold raw samples.
    """

    def __init__(self, stream: io.BufferedIOBase, name: str, raw_rate: int) -> None:
        self._stream, self._name, self._raw_rate = stream, name, raw_rate
        self._head = stream.read(8)
        if _SYNC.match(self._head):
            self._head += stream.read(_PROBE_BYTES)
            self._is_raw = not _decodes(self._head)
        else:
            self._is_raw = not _SIGNATURE.match(self._head)
        if self._is_raw:
            _log.info("No header starts %s, so it is read as raw 16-bit mono PCM at %s Hz.", name, f"{raw_rate:,}")
        self._interrupted, self._bytes_read = False, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Returns bytes as soon as they arrive. Ctrl-C, which could not pass through FFmpeg, is kept for later."""
        data, self._head = self._head[: len(buffer)], self._head[len(buffer) :]
        try:
            data = data or (b"" if self._interrupted else self._stream.read1(len(buffer)))
        except KeyboardInterrupt:
            self._interrupted = True
        buffer[: len(data)] = data
        self._bytes_read += len(data)
        return len(data)

    @contextlib.contextmanager
    def spooled(self) -> Iterator[NamedFile]:
        """Gives a temporary audio file with all that the pipe holds, which may not fit in memory."""
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "input")
            if self._is_raw:
                blocks = self._raw_blocks(self._raw_rate)
                with soundfile.SoundFile(path, "w", self._raw_rate, 1, "FLOAT", format="W64") as sound:
                    for block in blocks:
                        sound.write(block)
            else:
                with open(path, "wb") as file:
                    shutil.copyfileobj(self, file)
            self._pass_on_interrupt()
            yield NamedFile(path, self._name)

    def blocks(self, sample_rate: int) -> Iterator[np.ndarray]:
        """Yields [samples] float32 at `sample_rate` while they arrive. Raises `UserError` if they cannot be decoded."""
        if self._is_raw:
            yield from self._raw_blocks(sample_rate)
        elif self._head[4:8] == b"ftyp" or self._head.startswith(b"caff"):  # Their index may come last.
            with self.spooled() as file:
                yield from read_blocks(file, sample_rate)
        else:
            try:
                yield from self._decoded_blocks(sample_rate)
            except av.FFmpegError as error:
                self._pass_on_interrupt()
                raise UserError(f"{self._name} is damaged, or cannot be decoded from a pipe. Give a path.") from error
        self._pass_on_interrupt()

    def _raw_blocks(self, sample_rate: int) -> Iterator[np.ndarray]:
        converter = BlockConverter(self._raw_rate, sample_rate)
        blocks = map(converter.convert, iter(lambda: self.read(1 << 16), b""))
        return itertools.chain(blocks, map(BlockConverter.flush, [converter]))

    def _decoded_blocks(self, sample_rate: int) -> Iterator[np.ndarray]:
        warn = log_once()
        with open_container(cast(BinaryIO, self), probesize=str(_PROBE_BYTES)) as container:
            track, origin = audio_track(container, self._name, warn), (container.start_time or 0) / av.time_base
            decoder = Decoder(self._name, track.sample_rate, track.channels, origin, warn, _LIVE_BLOCK_SAMPLES)
            blocks = map(Mixer(self._name, warn).mix_live, decoder.blocks(self._packets(container, track, warn)))
            yield from resampled(blocks, track.sample_rate, sample_rate)

    def _packets(
        self, container: av.container.InputContainer, track: av.AudioStream, warn: Warn
    ) -> Iterator[av.Packet]:
        """The track's packets, with a warning if the pipe goes on where its header makes FFmpeg stop."""
        end = 0
        for packet in container.demux(track):
            end = max(end, (packet.pos or 0) + packet.size)
            yield packet
        if container.format.name in _STOPS_AT_STATED_END:
            self.read(_TAG_BYTES + 1)
            if self._bytes_read - end > _TAG_BYTES:
                advice = "If it is several files, give each on its own."
                warn("unread audio", f"{self._name} goes on past the end that its header states. {advice}")

    def _pass_on_interrupt(self) -> None:
        if self._interrupted:
            raise KeyboardInterrupt


def _decodes(head: bytes) -> bool:
    """Whether the first packets of a stream all decode, which raw samples that look like a header never do."""
    try:
        with open_container(io.BytesIO(head)) as container:
            packets = itertools.islice(container.demux(audio=0), _PROBE_PACKETS)
            return bool(container.streams.audio) and sum(len(packet.decode()) for packet in packets) > 1
    except (av.FFmpegError, IndexError):
        return False
