"""Opens and decodes audio files."""

import contextlib
import functools
import io
import itertools
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

import av
import numpy as np
import soundfile
import soxr

from rnnt.data import problems
from rnnt.data.audio.samples import as_float, check_format
from rnnt.data.problems import BadRow, Warn, ignore
from rnnt.system import files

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


_JITTER_SECONDS = 0.1  # A live recorder's times stray from its count of samples.
_TAGS = (b"ID3", b"TAG", b"APETAGEX")  # Where two files were joined, the decoder is handed their tags.


class Decoder:
    """Decodes one track once. What is damaged or missing becomes silence, with a warning.

    Args:
        name: What messages call the file.
        rate: Of the result. Parts of the track at another rate are resampled.
        channels: Of the result. Parts with another number are mixed down, and then fill each channel.
        origin: The time of the result's frame 0, in seconds.
        block_samples: About how many samples a block has, over all channels.
    """

    def __init__(
        self, name: str, rate: int, channels: int, origin: float, warn: Warn, block_samples: int = BLOCK_SAMPLES
    ) -> None:
        self._name, self._rate, self._channels, self._origin, self._warn = name, rate, channels, origin, warn
        self._block_frames = max(block_samples // channels, 1)
        self._first_frame = 0

    def blocks(
        self, packets: Iterable[av.Packet], start: int = 0, stop: int | None = None, after_seek: bool = False
    ) -> Iterator[np.ndarray]:
        """Yields [frames, channels] float32 from frame `start` to `stop`.

        Raises:
            BadRow: If no packet decodes, or the track is over a limit.
        """
        pieces = self._pieces(packets, start / self._rate, np.inf if stop is None else stop / self._rate, after_seek)
        count = 0
        for kind, run in itertools.groupby(pieces, _kind):
            for block in self._converted(run) if kind else self._silence(sum(run)):  # type: ignore[arg-type]
                first, count = self._first_frame + count, count + len(block)
                if len(part := block[max(start - first, 0) : None if stop is None else max(stop - first, 0)]):
                    yield part

    def _pieces(
        self, packets: Iterable[av.Packet], start: float, stop: float, after_seek: bool
    ) -> Iterator[av.AudioFrame | float]:
        """The decoded frames, and the seconds of each gap between them."""
        now, is_first, is_damaged, silence = 0.0, True, False, 0.0
        for packet in packets:
            try:
                frames = packet.decode()
            except av.FFmpegError:
                is_damaged |= not bytes(packet).startswith(_TAGS)
                continue
            for frame in frames:
                time = now if frame.pts is None else frame.time - self._origin
                if is_first and after_seek:
                    self._first_frame, now, is_damaged = round(time * self._rate), time, False
                is_gap = time - now > (0 if is_damaged else _JITTER_SECONDS)
                if time >= start and (is_damaged or (is_gap and not is_first)):
                    self._warn_of_gap(now)
                if is_gap:
                    if (silence := silence + time - now) > problems.MAX_CLIP_SECONDS:
                        raise BadRow("over a limit", f"{self._name} has times that jump to {time:,.0f} s.")
                    yield time - now
                    now = time
                now, is_first, is_damaged = now + frame.samples / frame.sample_rate, False, False
                yield frame
                if now > stop:
                    return
        if is_damaged and is_first:
            raise BadRow("undecodable audio", f"{self._name} is damaged or encrypted: none of its audio decodes.")
        if is_damaged:
            self._warn_of_gap(now)

    def _warn_of_gap(self, seconds: float) -> None:
        where = f"first at {seconds:.2f} s"
        self._warn("damaged audio", f"{self._name} has damaged or missing frames, {where}. They are read as silence.")

    def _silence(self, seconds: float) -> Iterator[np.ndarray]:
        for left in range(round(seconds * self._rate), 0, -self._block_frames):
            yield np.zeros((min(left, self._block_frames), self._channels), np.float32)

    def _converted(self, frames: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
        """Converts frames of one kind many at a time, which is several times faster than one by one."""
        first, waiting = next(frames), av.AudioFifo()
        rate = first.sample_rate
        check_format(self._name, rate, first.layout.nb_channels)
        resampler = None if rate == self._rate else soxr.ResampleStream(rate, self._rate, self._channels)
        for frame in itertools.chain([first], frames, [None]):
            if frame is not None:
                frame.pts = None  # Or the queue would insist on times without jitter.
                waiting.write(frame)
            if frame is None or waiting.samples >= self._block_frames:
                block = self._samples(waiting.read())
                yield block if resampler is None else resampler.resample_chunk(block, last=frame is None)

    def _samples(self, frame: av.AudioFrame | None) -> np.ndarray:
        if frame is None:
            return np.zeros((0, self._channels), np.float32)
        array = frame.to_ndarray()
        samples = as_float(array.T if frame.format.is_planar else array.reshape(frame.samples, -1))
        if samples.shape[1] != self._channels:
            samples = np.repeat(samples.mean(axis=1, keepdims=True), self._channels, axis=1)
        return np.ascontiguousarray(samples)


def _kind(piece: av.AudioFrame | float) -> tuple[int, int, str] | None:
    return None if isinstance(piece, float) else (piece.sample_rate, piece.layout.nb_channels, piece.format.name)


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
        if (seconds := self._unread_seconds()) > problems.DURATION_TOLERANCE:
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
        if stop - start > is_lossy * problems.DURATION_TOLERANCE * self.rate:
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


# Not FFmpeg's playlists and scripts, which would open other files and URLs.
_FORMATS = "aac,aiff,amr,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpegts,nistsphere,ogg,w64,wav"
_SEEKS_EXACTLY = {"aac", "matroska", "mov", "mp3"}
_WARM_UP_SECONDS = 1.0  # A frame depends on those before it, so the first ones after a seek decode wrongly.


def open_container(source: str | BinaryIO, **options: str) -> av.container.InputContainer:
    """Opens a local path or a file object with FFmpeg's `options`. Raises `av.FFmpegError` for an unknown format."""
    return av.open(
        f"file:{source}" if isinstance(source, str) else source,
        mode="r",
        container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "file", **options},
        metadata_errors="replace",
    )


def audio_track(container: av.container.InputContainer, name: str, warn: Warn) -> av.AudioStream:
    """The track to read: the first that there is a decoder for. Raises `BadRow` if there is none."""
    tracks = [track for track in container.streams.audio if track.codec_context and track.sample_rate]
    if not tracks:
        cause = "no audio track that can be decoded" if container.streams.audio else "no audio track"
        raise BadRow("undecodable audio", f"{name} has {cause}.")
    if (count := len(container.streams.audio)) > 1:
        advice = f"Mix them with: ffmpeg -i FILE -filter_complex amix=inputs={count} mixed.flac"
        warn("several tracks", f"{name} has {count} audio tracks, and only the first is read. {advice}")
    check_format(name, tracks[0].sample_rate, tracks[0].channels)
    return tracks[0]


class Packets(NamedTuple):
    """Where a track's packets lie in time and in their file.

    Attributes:
        seconds: The track's length, with its gaps.
        end_of_all: The time at which the last of all tracks ends.
        first_position, last_position: The bytes at which the first and the last packet start, or their Ogg pages.
        last_byte: Where the last packet ends.
    """

    seconds: float
    end_of_all: float
    first_position: int
    last_position: int
    last_byte: int


class MediaFile:
    """A `Sound` from FFmpeg. Close it after use.

    Args:
        source: A local path, or a file that can seek.

    Attributes:
        format: FFmpeg's name for the container. MP4 and M4A are "mov", and WebM is "matroska".
        stated_seconds: The track's length by its header, or FFmpeg's guess.
        skips_priming: For an MP3, whether it has the header that gives its exact start and length.

    Raises:
        av.FFmpegError: If FFmpeg does not know the format.
        BadRow: If the file has no audio, or is over a limit.
    """

    def __init__(self, source: str | BinaryIO, name: str, warn: Warn) -> None:
        self._source = source
        self._size = os.path.getsize(source) if isinstance(source, str) else source.seek(0, os.SEEK_END)
        self.name, self._warn = name, warn
        self._container, self._is_at_start = self._open(), True
        try:
            track = audio_track(self._container, name, warn)
        except BadRow:
            self.close()
            raise
        self._index, self.rate, self.channels = track.index, track.sample_rate, track.channels
        self.format = self._container.format.name.partition(",")[0]
        self._origin = (self._container.start_time or 0) / av.time_base
        self._bit_rate, self.skips_priming = track.bit_rate, bool(track.start_time)
        ticks = max(track.duration or 0, track.frames if self.format == "caf" else 0)  # A CAF's follows from its size.
        self.stated_seconds = float(ticks * track.time_base) if ticks and track.time_base else None

    def close(self) -> None:
        self._container.close()

    @functools.cached_property
    def frames(self) -> int:
        if self.format == "ogg":  # Each stream of a chain has times and padding of its own.
            return sum(map(len, self._decode(0)))
        seconds, stated = self.packets.seconds, self.stated_seconds
        is_guess = stated is not None and self._may_be_guess(stated)
        if stated is None:  # Then the header may say how long the longest track is.
            missing = (self._container.duration or 0) / av.time_base - self.packets.end_of_all
        else:
            missing = 0 if is_guess else stated - seconds
        if missing > problems.DURATION_TOLERANCE:
            raise truncated(self.name)
        if self.format == "wav" and self._seconds_from(self.packets.last_byte) > problems.DURATION_TOLERANCE:
            raise BadRow("undecodable audio", f"{self.name} goes on past its stated end. If it is several, split it.")
        if stated and (self.skips_priming or not is_guess) and abs(stated - seconds) <= problems.DURATION_TOLERANCE:
            seconds = stated  # It leaves out the codec's padding.
        return round(seconds * self.rate)

    @functools.cached_property
    def packets(self) -> Packets:
        """What one pass over the file finds, without decoding."""
        total, first, last, last_size, ends = 0, None, 0, 0, dict[int, int]()
        with self._reading() as track:
            for packet in self._container.demux():
                index, duration = packet.stream_index, packet.duration or 0
                if (time := packet.pts) is not None:
                    ends[index] = max(ends.get(index, 0), time + duration)
                if index == self._index and (size := packet.size):
                    total, last, last_size = total + duration, packet.pos or last, size
                    first = last if first is None else first
        times = {index: float(end * (self._container.streams[index].time_base or 0)) for index, end in ends.items()}
        summed = float((total - (track.start_time or 0)) * (track.time_base or 0))
        seconds = max(summed, times.get(self._index, 0) - self._origin, 0)
        return Packets(seconds, max(times.values(), default=0), first or 0, last, last + last_size)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        if stop is None:
            frames = self.frames  # Which refuses a file that is cut off.
            is_padded = self.format == "mov" and frames == round((self.stated_seconds or 0) * self.rate)
            stop = frames if is_padded else None
        yield from self._decode(start, stop)

    def _may_be_guess(self, seconds: float) -> bool:
        """Where no header states a length, FFmpeg guesses one from the bit rate."""
        guess = self._seconds_from(self.packets.first_position)
        return self.format in ("aac", "amr", "mp3") and seconds < guess + problems.DURATION_TOLERANCE

    def _seconds_from(self, byte: int) -> float:
        return 8 * (self._size - byte) / self._bit_rate if self._bit_rate else 0.0

    def _decode(self, start: int, stop: int | None = None) -> Iterator[np.ndarray]:
        with self._reading() as track:
            seconds = start / self.rate - _WARM_UP_SECONDS
            seeks = seconds > 0 and self.format in _SEEKS_EXACTLY
            if seeks:
                try:
                    self._container.seek(int((self._origin + seconds) * av.time_base))
                except av.FFmpegError:  # As past the end of some formats.
                    track, seeks = self._rewind(), False
            decoder = Decoder(self.name, self.rate, self.channels, self._origin, self._warn)
            yield from decoder.blocks(self._container.demux(track), start, stop, after_seek=seeks)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        """Gives the track at its start, and turns FFmpeg's errors into `BadRow`."""
        try:
            track = self._container.streams[self._index] if self._is_at_start else self._rewind()
            self._is_at_start = False
            yield track
        except av.error.PatchWelcomeError as error:
            cause = "joins streams of different kinds, or uses a feature that FFmpeg lacks"
            raise BadRow("undecodable audio", f"{self.name} {cause}. Give its parts as files of their own.") from error
        except av.FFmpegError as error:
            advice = f"Copy it again. {keep_the_rest(self.name)}"
            raise BadRow("truncated audio", f"{self.name} is truncated or damaged. {advice}") from error

    def _rewind(self) -> Any:
        """Opens the file again, since seeking to the start would lose the codec's priming."""
        self.close()
        self._container = self._open()
        return self._container.streams[self._index]

    def _open(self) -> av.container.InputContainer:
        if not isinstance(self._source, str):
            self._source.seek(0)
        return open_container(self._source)


# libsndfile's MP3 decoder stops at a length that it may have guessed, and prints its complaints by itself.
_MPEG_AUDIO = re.compile(rb"ID3|\xff[\xe0-\xff]")
_SIGNATURE_BYTES = {"aiff": 4, "caf": 4, "mov": 8}  # Of the formats in which FFmpeg stops at the stated end.


@contextlib.contextmanager
def open_sound(source: Source, warn: Warn, until: float = math.inf) -> Iterator[Sound]:
    """Opens an audio file. Every failure to read it, within the block too, becomes a `BadRow`.

    Args:
        source: Its path or its bytes.
        warn: Is told what is wrong with a file that can be read all the same.
        until: The last second that will be read. A segment is spared the passes over its whole recording.
    """
    with _opener(source) as opener:
        yield opener.open(warn, until)


def measure(source: Source) -> tuple[float, int]:
    """The seconds and the channels of a file, as a corpus records them. Raises `BadRow` if it has no samples."""
    with _opener(source) as opener:
        sound = opener.open(ignore, math.inf)
        if not (seconds := sound.frames / sound.rate):
            raise BadRow("empty audio", f"{sound.name} holds no samples.")
        # Stored runs know their corpus by its durations. For an MP3 that states none, that is libsndfile's estimate.
        if isinstance(sound, MediaFile) and sound.format == "mp3" and not sound.skips_priming:
            other = opener.with_libsndfile(ignore)
            if other and abs(other.frames / other.rate - seconds) <= problems.DURATION_TOLERANCE:
                seconds = other.frames / other.rate
        return seconds, sound.channels


@contextlib.contextmanager
def _opener(source: Source) -> Iterator["_Opener"]:
    name = "the audio" if isinstance(source, bytes) else source if isinstance(source, str) else source.name
    try:
        with contextlib.ExitStack() as stack:
            yield _Opener(source.path if isinstance(source, NamedFile) else source, name, stack)
    except FileNotFoundError as error:
        raise BadRow("missing audio", f"{name} does not exist.") from error
    except OSError as error:
        raise BadRow("unreadable audio", f"{name} cannot be read: {error.strerror or error}.") from error


def _is_chain(sound: SoundFile, media: MediaFile) -> bool:
    """Whether an Ogg file has further streams after the one that libsndfile reads."""
    return media.packets.seconds > sound.frames / sound.rate + problems.DURATION_TOLERANCE


class _Opener:
    """Tries the decoders on one file. `stack` closes them."""

    def __init__(self, source: str | bytes, name: str, stack: contextlib.ExitStack) -> None:
        self._source, self._name, self._stack = source, name, stack
        self._file = self._open_file()
        if not self._file.seekable():
            raise BadRow("unreadable audio", f"{name} is a pipe. Save its audio to a file, or pass its bytes.")
        self._head = self._file.read(1024)

    def open(self, warn: Warn, until: float) -> Sound:
        if self._is_shorten():
            raise self._undecodable()
        if _MPEG_AUDIO.match(self._head):
            with contextlib.suppress(av.FFmpegError):  # Some other formats may start with an ID3 tag too.
                return self._stack.enter_context(contextlib.closing(self._media_file(warn)))
        sound = self.with_libsndfile(warn)
        if sound is None or sound.format == "MP3" or not sound.states_length():
            media = self._with_ffmpeg(warn)
            if (signature := _SIGNATURE_BYTES.get(media.format)) and until == math.inf:
                warn_if_joined(self._open_file(), signature, media.packets.last_byte, self._name, warn)
            return media
        if sound.format in ("NIST", "OGG") and until * sound.rate > sound.frames:
            # libsndfile keeps quiet about these formats' ends. A file that FFmpeg cannot open is left to it.
            with contextlib.suppress(av.FFmpegError), contextlib.closing(self._media_file(ignore)) as media:
                if sound.format == "OGG" and _is_chain(sound, media):
                    return self._with_ffmpeg(warn)
                if self._is_cut_off(sound, media):
                    raise truncated(self._name)
        sound.check()
        return sound

    def _is_cut_off(self, sound: SoundFile, media: MediaFile) -> bool:
        if sound.format == "NIST":
            return round((media.stated_seconds or 0) * sound.rate) > sound.frames
        if not sound.has_junk():
            return False
        tail = self._open_file()  # The junk is a tag, or else the start of another page.
        tail.seek(media.packets.last_position + 1)
        return b"OggS" in tail.read(1 << 17)

    def _is_shorten(self) -> bool:
        return self._head.startswith(b"NIST_1A") and b"shorten" in self._head

    def with_libsndfile(self, warn: Warn) -> SoundFile | None:
        try:
            sound = SoundFile(self._file, self._name, warn, self._open_file)
            return self._stack.enter_context(contextlib.closing(sound))
        except soundfile.LibsndfileError:
            return None

    def _with_ffmpeg(self, warn: Warn) -> MediaFile:
        try:
            return self._stack.enter_context(contextlib.closing(self._media_file(warn)))
        except av.FFmpegError as error:
            raise self._undecodable() from error

    def _media_file(self, warn: Warn) -> MediaFile:
        """FFmpeg reads a local path without calling back into Python."""
        path = self._source if isinstance(self._source, str) and not files.is_remote(self._source) else None
        return MediaFile(path or self._open_file(), self._name, warn)

    def _open_file(self) -> BinaryIO:
        source = self._source
        return self._stack.enter_context(io.BytesIO(source) if isinstance(source, bytes) else files.open_binary(source))

    def _undecodable(self) -> BadRow:
        name, head = self._name, self._head
        if not head:
            return BadRow("empty audio", f"{name} is an empty file.")
        if self._is_shorten():
            cause = f"is shorten-coded SPHERE. Convert it with: sph2pipe -f wav {in_command(name)} converted.wav"
        elif head.startswith(b"version https://git-lfs"):
            cause = "is a Git LFS pointer. Fetch the audio with: git lfs pull"
        elif head[4:8] == b"ftyp":
            cause = "is an M4A or MP4 file without its index: it is truncated, or was never finished. Copy it again."
        else:
            cause = f"is damaged or in an unknown format. If it plays, try: ffmpeg -i {in_command(name)} converted.flac"
        return BadRow("undecodable audio", f"{name} {cause}")
