"""The two decoders, libsndfile and FFmpeg, behind one interface. `rnnt.data.audio.read` says which reads a file."""

import contextlib
import functools
import itertools
import math
import os
import shlex
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

import av
import numpy as np
import soundfile

from rnnt.data import problems
from rnnt.data.audio.samples import Downmixer, as_float, check_format, resample_blocks
from rnnt.data.problems import BadRow, Warn

_BLOCK_SAMPLES = 1 << 20  # About how many are decoded at a time, over all channels.
_JOIN_SEARCH_BYTES = 1 << 24  # An MP4's index, which may follow its audio, is smaller.
_FLAC_READ_AHEAD_BYTES = 1 << 14  # At least what libFLAC has taken from its file and not yet decoded.
_SIGNATURE_BYTES = {"aiff": 4, "au": 4, "caf": 4, "flac": 4, "rf64": 4, "mov": 8}  # These stop at their stated end.
# Not FFmpeg's playlists and scripts, which would open other files and URLs.
_FFMPEG_FORMATS = "aac,aiff,amr,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpegts,nistsphere,ogg,w64,wav"
_SEEKS_EXACTLY = ("aac", "matroska", "mov", "mp3")
_PRE_ROLL_SECONDS = 1.0  # A packet depends on those before it, so the first ones after a seek decode wrongly.
_JITTER_SECONDS = 0.1  # A live recorder's timestamps stray from its count of samples.
_TAGS = (b"ID3", b"TAG", b"APETAGEX")  # Where two files were joined, the decoder is handed their tags.


class NamedFile(NamedTuple):
    """A file that messages call by another name than its path, such as a copy of standard input."""

    path: str
    name: str


class Sound(Protocol):
    """Open audio, for one thread. A frame is one sample of each channel, and `name` is what messages call it."""

    name: str
    rate: int
    channels: int

    @property
    def frames(self) -> int:
        """Its length, which may take a pass over the file. A lossy codec's may be off by `DURATION_TOLERANCE`."""

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Yields [frames, channels] float32 from frame `start` to `stop`, or to the end if that comes first."""


def truncated(name: str, cause: str = "is truncated: its end is missing") -> BadRow:
    """The error for a file that cannot be read to its end."""
    advice = f"To use what is there, convert it with: ffmpeg -i {shell_word(name)} converted.flac"
    return BadRow("truncated audio", f"{name} {cause}. Copy it again. {advice}")


def shell_word(name: str) -> str:
    """A file's name in a suggested command. Bytes, a pipe and a remote file must first be saved as FILE."""
    return shlex.quote(name) if os.path.isfile(name) else "FILE"


def _warn_if_joined(file: BinaryIO, format: str, position: int, name: str, warn: Warn) -> None:
    """Warns if a file's signature comes again soon after `position`, near which its audio ends."""
    if format in _SIGNATURE_BYTES and position < file.seek(0, os.SEEK_END):
        file.seek(0)
        signature = file.read(_SIGNATURE_BYTES[format])
        file.seek(max(position, len(signature)))
        if signature in file.read(_JOIN_SEARCH_BYTES):
            warn("unread audio", f"{name} is several files joined, and only the first is read. Give each on its own.")


class LibsndfileSound:
    """A `Sound` from libsndfile, which raises `soundfile.LibsndfileError` if it cannot open `file`. Close it."""

    def __init__(self, file: BinaryIO, name: str, warn: Warn) -> None:
        file.seek(0, os.SEEK_END)  # Empties Python's buffer, so that `file` and its descriptor share one position.
        file.seek(0)
        # Given a descriptor, libsndfile reads without calling back into Python, so threads run in parallel.
        self._sound = soundfile.SoundFile(os.dup(file.fileno()) if hasattr(file, "name") else file)
        self._file = file
        self._warn = warn
        self.name = name
        self.rate: int = self._sound.samplerate
        self.channels: int = self._sound.channels
        self.frames: int = self._sound.frames

    def close(self) -> None:
        self._sound.close()

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = self.frames if stop is None else min(stop, self.frames)
        try:
            if 0 < start < stop:
                self._sound.seek(start)
            while start < stop:
                wanted = min(stop - start, _BLOCK_SAMPLES // self.channels)
                block = self._sound.read(wanted, dtype="float32", always_2d=True)
                start += len(block)
                if len(block):
                    yield block
                if len(block) < wanted:
                    break
        except soundfile.LibsndfileError as error:
            raise self._damaged(start) from error
        format = self._sound.format.lower()
        is_lossy = format == "ogg" or self._sound.subtype.startswith("MPEG")
        if stop - start > (problems.DURATION_TOLERANCE * self.rate if is_lossy else 0):
            raise self._damaged(start)
        if start == self.frames and (position := self._file.tell()) < self._file.seek(0, os.SEEK_END):
            read_ahead = _FLAC_READ_AHEAD_BYTES if format == "flac" else 0
            _warn_if_joined(self._file, format, position - read_ahead, self.name, self._warn)

    def _damaged(self, frame: int) -> BadRow:
        where = f" after {frame / self.rate:.2f} s of its {self.frames / self.rate:.2f} s" if frame else ""
        return truncated(self.name, f"is truncated or damaged{where}")


def open_container(source: str | BinaryIO, **options: str) -> av.container.InputContainer:
    """Opens a local path or a file object with FFmpeg's `options`. Raises `av.FFmpegError` for an unknown format."""
    url = f"file:{source}" if isinstance(source, str) else source
    options |= {"format_whitelist": _FFMPEG_FORMATS, "protocol_whitelist": "file"}
    return av.open(url, mode="r", container_options=options, metadata_errors="replace")


class Track:
    """A container's first audio track that FFmpeg can decode. Raises `BadRow` if there is none, or it is over a limit.

    What is damaged or missing decodes to silence, with a warning. A part with another rate or number of channels is
    converted to those of the track's start.
    """

    def __init__(
        self, container: av.container.InputContainer, name: str, warn: Warn, block_samples: int = _BLOCK_SAMPLES
    ) -> None:
        streams = container.streams.audio
        stream = next((each for each in streams if each.codec_context and each.sample_rate), None)
        if stream is None:
            raise BadRow("undecodable audio", f"{name} has no audio track{' that can be decoded' if streams else ''}.")
        if len(streams) > 1:
            advice = f"Mix them with: ffmpeg -i FILE -filter_complex amix=inputs={len(streams)} mixed.flac"
            warn("several tracks", f"{name} has {len(streams)} audio tracks, and only the first is read. {advice}")
        check_format(name, stream.sample_rate, stream.channels)
        self.name = name
        self.index = stream.index
        self.rate = stream.sample_rate
        self.channels = stream.channels
        self._warn = warn
        self._origin = (container.start_time or 0) / av.time_base  # The timestamp of frame 0, in seconds.
        self._block_frames = max(block_samples // self.channels, 1)
        self._position = 0

    def decode(
        self, packets: Iterable[av.Packet], start: int = 0, stop: int | None = None, after_seek: bool = False
    ) -> Iterator[np.ndarray]:
        """Yields [frames, channels] float32 from frame `start` to `stop`. Raises `BadRow` if no packet decodes."""
        self._position = 0
        stop_seconds = math.inf if stop is None else stop / self.rate
        pieces = self._frames_and_gaps(packets, start / self.rate, stop_seconds, after_seek)
        run: Any
        for sample_format, run in itertools.groupby(pieces, _sample_format):
            for block in self._convert(run, *sample_format[:2]) if sample_format else self._silence(sum(run)):
                first = max(start - self._position, 0)
                end = len(block) if stop is None else min(stop - self._position, len(block))
                self._position += len(block)
                if first < end:
                    yield block[first:end]

    def _frames_and_gaps(
        self, packets: Iterable[av.Packet], start: float, stop: float, after_seek: bool
    ) -> Iterator[av.AudioFrame | float]:
        """FFmpeg's decoded frames, and the seconds of each gap between them."""
        now = silence = 0.0
        is_first = True
        is_damaged = False
        for packet in packets:
            try:
                frames = packet.decode()
            except av.FFmpegError:
                is_damaged |= not bytes(packet).startswith(_TAGS)
                continue
            for frame in frames:
                time = now if frame.pts is None else frame.time - self._origin
                if is_first and after_seek:
                    self._position = round(time * self.rate)
                    now = time
                    is_damaged = False
                is_gap = time - now > (0 if is_damaged else _JITTER_SECONDS)
                if time >= start and (is_damaged or (is_gap and not is_first)):
                    self._warn_of_gap(now)
                if is_gap:
                    silence += time - now
                    if silence > problems.MAX_CLIP_SECONDS:
                        raise BadRow("over a limit", f"{self.name} has timestamps that jump to {time:,.0f} s.")
                    yield time - now
                    now = time
                now += frame.samples / frame.sample_rate
                is_first = is_damaged = False
                yield frame
                if now > stop:
                    return
        if is_damaged and is_first:
            raise BadRow("undecodable audio", f"{self.name} is damaged or encrypted: none of its audio decodes.")
        if is_damaged:
            self._warn_of_gap(now)

    def _warn_of_gap(self, seconds: float) -> None:
        where = f"first at {seconds:.2f} s"
        self._warn("damaged audio", f"{self.name} has damaged or missing frames, {where}. They are read as silence.")

    def _silence(self, seconds: float) -> Iterator[np.ndarray]:
        for left in range(round(seconds * self.rate), 0, -self._block_frames):
            yield np.zeros((min(left, self._block_frames), self.channels), np.float32)

    def _convert(self, frames: Iterator[av.AudioFrame], rate: int, channels: int) -> Iterator[np.ndarray]:
        check_format(self.name, rate, channels)
        blocks = self._gather(frames)
        if channels != self.channels:
            mono = map(Downmixer(self.name, self._warn).mix, blocks)
            blocks = (np.repeat(block[:, None], self.channels, axis=1) for block in mono)
        return resample_blocks(blocks, rate, self.rate, self.channels)

    def _gather(self, frames: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
        """Makes arrays of many frames at a time, which is several times faster than one by one."""
        queue = av.AudioFifo()
        for frame in frames:
            frame.pts = None  # Or the queue would insist on timestamps without jitter.
            queue.write(frame)
            if queue.samples >= self._block_frames:
                yield _as_array(queue.read())
        if queue.samples:
            yield _as_array(queue.read())


def _sample_format(piece: av.AudioFrame | float) -> tuple[int, int, str] | None:
    return None if isinstance(piece, float) else (piece.sample_rate, piece.layout.nb_channels, piece.format.name)


def _as_array(frame: Any) -> np.ndarray:
    array = frame.to_ndarray()
    array = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
    return np.ascontiguousarray(as_float(array))


class _Extent(NamedTuple):
    """A track's length with its gaps, the time at which the longest track ends, and the bytes that the track spans."""

    seconds: float
    end_of_all: float
    first_byte: int
    end_byte: int


class FfmpegSound(Track):
    """A `Sound` from FFmpeg, which raises `av.FFmpegError` if it cannot open `file`. Close it.

    Attributes:
        format: FFmpeg's name for the container. MP4 and M4A are "mov", and WebM is "matroska".
        skips_priming: For an MP3, whether it has the header that gives its exact start and length.
    """

    def __init__(self, file: BinaryIO, name: str, warn: Warn, skip_bytes: int = 0) -> None:
        self._file = file
        self._skip_bytes = skip_bytes
        self._size = file.seek(0, os.SEEK_END)
        self._open()
        try:
            super().__init__(self._container, name, warn)
        except BadRow:
            self.close()
            raise
        stream: Any = self._container.streams[self.index]
        self.format = self._container.format.name.partition(",")[0]
        self.skips_priming = bool(stream.start_time)
        self._bit_rate = stream.bit_rate
        ticks = max(stream.duration or 0, stream.frames if self.format == "caf" else 0)  # A CAF's is from its size.
        self._stated_seconds = float(ticks * (stream.time_base or 0))

    def _open(self) -> None:
        self._file.seek(0)
        source = getattr(self._file, "name", self._file)  # A local path needs no calls back into Python.
        self._container = open_container(source, skip_initial_bytes=str(self._skip_bytes))
        self._is_at_start = True

    def close(self) -> None:
        self._container.close()

    @functools.cached_property
    def frames(self) -> int:
        """Raises `BadRow` if the packets end before the header says."""
        if self.format == "ogg":  # Each stream of a chain has timestamps and padding of its own.
            return sum(map(len, self._read(0, None)))
        seconds = self._extent.seconds
        stated = self._stated_seconds
        is_estimate = self._may_be_estimate(stated)
        if stated:
            missing = 0 if is_estimate else stated - seconds
        else:  # Then the header may say how long the longest track is.
            missing = (self._container.duration or 0) / av.time_base - self._extent.end_of_all
        if missing > problems.DURATION_TOLERANCE:
            raise truncated(self.name)
        if stated and (self.skips_priming or not is_estimate) and abs(stated - seconds) <= problems.DURATION_TOLERANCE:
            seconds = stated  # It leaves out the codec's padding.
        return round(seconds * self.rate)

    def _may_be_estimate(self, seconds: float) -> bool:
        """Where no header states a length, FFmpeg estimates one from the bit rate."""
        estimate = 8 * (self._size - self._extent.first_byte) / self._bit_rate if self._bit_rate else 0
        return self.format in ("aac", "amr", "mp3") and seconds < estimate + problems.DURATION_TOLERANCE

    @functools.cached_property
    def _extent(self) -> _Extent:
        """Takes one pass over the packets, without decoding them."""
        ticks = position = end_byte = 0
        first_byte = None
        ends: dict[int, int] = {}
        with self._from_start() as stream:
            for packet in self._container.demux():
                index = packet.stream_index
                duration = packet.duration or 0
                if (time := packet.pts) is not None:
                    ends[index] = max(ends.get(index, 0), time + duration)
                if index == self.index and (size := packet.size):
                    ticks += duration
                    position = packet.pos or position
                    first_byte = position if first_byte is None else first_byte
                    end_byte = position + size
        times = {index: float(end * (self._container.streams[index].time_base or 0)) for index, end in ends.items()}
        summed = float((ticks - (stream.start_time or 0)) * (stream.time_base or 0))
        seconds = max(summed, times.get(self.index, 0) - self._origin, 0)
        return _Extent(seconds, max(times.values(), default=0), first_byte or 0, end_byte)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        if stop is not None:
            yield from self._read(start, stop)
            return
        frames = self.frames  # Which refuses a truncated file.
        is_padded = self.format == "mov" and frames == round(self._stated_seconds * self.rate)
        yield from self._read(start, frames if is_padded else None)
        if self.format in _SIGNATURE_BYTES:
            _warn_if_joined(self._file, self.format, self._extent.end_byte, self.name, self._warn)

    def _read(self, start: int, stop: int | None) -> Iterator[np.ndarray]:
        seconds = start / self.rate - _PRE_ROLL_SECONDS
        if seconds > 0 and self.format in _SEEKS_EXACTLY:
            with self._from_start() as stream:
                if self._seek(seconds):
                    yield from self.decode(self._container.demux(stream), start, stop, after_seek=True)
                    return
        with self._from_start() as stream:
            yield from self.decode(self._container.demux(stream), start, stop)

    def _seek(self, seconds: float) -> bool:
        try:
            self._container.seek(int((self._origin + seconds) * av.time_base))
        except av.FFmpegError:  # As past the end of some formats.
            return False
        return True

    @contextlib.contextmanager
    def _from_start(self) -> Iterator[Any]:
        """Gives the track's stream at its start, and turns FFmpeg's errors into `BadRow`."""
        try:
            if not self._is_at_start:  # Seeking to the start would lose the codec's priming.
                self.close()
                self._open()
            self._is_at_start = False
            yield self._container.streams[self.index]
        except av.error.PatchWelcomeError as error:
            cause = "joins streams of different kinds, or uses a feature that FFmpeg lacks"
            raise BadRow("undecodable audio", f"{self.name} {cause}. Give its parts as files of their own.") from error
        except av.FFmpegError as error:
            raise truncated(self.name, "is truncated or damaged") from error
