"""Audio in the files that FFmpeg decodes, through PyAV: M4A, MP4, WebM, AAC, MP3 and the like."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np

from rnnt.data import limits
from rnnt.data.audio.frames import Decoder
from rnnt.data.audio.samples import check_format
from rnnt.data.audio.sound import keep_the_rest, truncated
from rnnt.data.problems import BadRow, Warn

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
        if missing > limits.DURATION_TOLERANCE:
            raise truncated(self.name)
        if self.format == "wav" and self._seconds_from(self.packets.last_byte) > limits.DURATION_TOLERANCE:
            raise BadRow("undecodable audio", f"{self.name} goes on past its stated end. If it is several, split it.")
        if stated and (self.skips_priming or not is_guess) and abs(stated - seconds) <= limits.DURATION_TOLERANCE:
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
        return self.format in ("aac", "amr", "mp3") and seconds < guess + limits.DURATION_TOLERANCE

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
