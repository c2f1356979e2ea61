"""From FFmpeg's packets to blocks of samples that have one rate and layout, and keep their place in time."""

import itertools
from collections.abc import Iterable, Iterator

import av
import numpy as np
import soxr

from rnnt.data import limits
from rnnt.data.audio.samples import as_float, check_format
from rnnt.data.audio.sound import BLOCK_SAMPLES
from rnnt.data.problems import BadRow, Warn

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
                    if (silence := silence + time - now) > limits.MAX_CLIP_SECONDS:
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
