"""Audio files, segments, shard records and Python rows, as mono float32 samples. Every function is thread-safe."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import soxr

from rnnt.data import problems, tfrecord
from rnnt.data.audio.decoders import NamedFile, Sound, Source, measure, open_sound
from rnnt.data.audio.samples import Mixer, as_frames, resample
from rnnt.data.corpus import Utterance
from rnnt.data.problems import BadRow, Warn, log_for_row, log_once
from rnnt.data.row_audio import Waveform
from rnnt.system import files

EXTENSIONS = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".nist", ".aif", ".aiff", ".au", ".caf", ".w64"),
    *(".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr"),
)
"""What counts as audio in a corpus's folder, best first."""

READER_VERSION = 2
"""Part of the key of whatever is cached about a file. Raise it when a file may read differently."""


class Header(NamedTuple):
    """What an audio file says about itself."""

    seconds: float
    channels: int


def read_audio(source: str | bytes, sample_rate: int) -> np.ndarray:
    """Decodes a whole audio file, mixes it down and resamples it.

    Damaged frames, channels that cancel each other and the like are logged as warnings that name the file.

    Args:
        source: The file's path or its bytes: WAV, FLAC, MP3, Ogg, M4A, AAC, WebM, MP4 and more.
        sample_rate: The rate of the result, in hertz.

    Returns:
        [samples] float32, with full scale at 1.

    Raises:
        UserError: If the file is missing, empty, truncated, in an unknown format or over a limit.
    """
    warn = log_once()
    with open_sound(_resolved(source), warn) as sound:
        _check_size(sound, sound.frames)
        if not (blocks := list(map(Mixer(sound.name, warn).mix, sound.blocks()))):
            raise BadRow("empty audio", f"{sound.name} holds no samples.")
        return resample(_joined(blocks), sound.rate, sample_rate)


def read_blocks(source: Source | Utterance, sample_rate: int, warn: Warn | None = None) -> Iterator[np.ndarray]:
    """Decodes audio of any length in bounded memory. The errors are those of `read_audio` and `read_utterance`.

    Args:
        source: A file's path or its bytes, or an utterance.
        sample_rate: The rate of the result, in hertz.
        warn: Takes the warnings, which are otherwise logged.

    Yields:
        [samples] float32 blocks, which together are the whole recording. A file without samples is no error here.
    """
    if isinstance(source, Utterance):
        with open_utterance(source, warn) as (blocks, rate):
            yield from resampled(blocks, rate, sample_rate)
    else:
        with open_sound(_resolved(source), warn := warn or log_once()) as sound:
            yield from resampled(map(Mixer(sound.name, warn).mix, sound.blocks()), sound.rate, sample_rate)


def resampled(blocks: Iterable[np.ndarray], from_rate: int, to_rate: int) -> Iterator[np.ndarray]:
    """Resamples [samples] blocks as one signal."""
    if from_rate == to_rate:
        yield from blocks
        return
    resampler = soxr.ResampleStream(from_rate, to_rate, 1)
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def read_utterance(utterance: Utterance, sample_rate: int) -> np.ndarray:
    """Decodes an utterance from its file, its shard or its Python row.

    Args:
        utterance: Its `offset`, `duration` and `channel` select the samples.
        sample_rate: The rate of the result, in hertz.

    Returns:
        [samples] float32, within 0.15 s of the utterance's duration.

    Raises:
        UserError: If the audio is missing, damaged or of another length. The message starts with the row's origin.
    """
    samples, rate = read_native(utterance)
    return resample(samples, rate, sample_rate)


def read_native(utterance: Utterance) -> tuple[np.ndarray, int]:
    """Returns an utterance's [samples] float32 at the rate that they are stored at, and that rate."""
    with open_utterance(utterance) as (blocks, rate):
        return _joined(list(blocks)), rate


@contextlib.contextmanager
def open_utterance(utterance: Utterance, warn: Warn | None = None) -> Iterator[tuple[Iterator[np.ndarray], int]]:
    """Gives an utterance's [samples] float32 in blocks, at the rate that they are stored at, and that rate.

    Args:
        utterance: As for `read_utterance`, which also says what is raised.
        warn: Takes the warnings. By default the first few of each kind in a corpus are logged.
    """
    warn = warn or log_for_row(utterance.origin)
    try:
        content = stored_audio(utterance)
        until = math.inf if utterance.offset is None else utterance.offset + utterance.duration
        with _open(content, warn, until) as sound:
            yield map(Mixer(sound.name, warn, utterance.channel).mix, _blocks_of(utterance, sound)), sound.rate
    except BadRow as bad:
        raise BadRow(bad.problem.kind, bad.problem.message, utterance.origin) from bad


def stored_audio(utterance: Utterance) -> str | bytes | Waveform:
    """The whole recording that an utterance is cut from: a path, the bytes of a file, or samples."""
    if utterance.row_audio:
        return utterance.row_audio.fetch()
    return utterance.audio_filepath if utterance.record is None else read_record(utterance)


def content_seconds(content: bytes | Waveform) -> float:
    """The length of audio that is in memory. Raises `BadRow` if it is empty or malformed."""
    if isinstance(content, bytes):
        return read_header(content).seconds
    if not (frames := len(as_frames(*content))):
        raise BadRow("empty audio", "the array holds no samples.")
    return frames / content.sample_rate


class _Array:
    """A `Sound` from a Python row's samples."""

    def __init__(self, waveform: Waveform) -> None:
        self._samples, self.name, self.rate = as_frames(*waveform), "the array", waveform.sample_rate
        self.frames, self.channels = self._samples.shape

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        yield self._samples[start:stop]


def _open(content: str | bytes | Waveform, warn: Warn, until: float) -> contextlib.AbstractContextManager[Sound]:
    return (
        contextlib.nullcontext(_Array(content)) if isinstance(content, Waveform) else open_sound(content, warn, until)
    )


def _blocks_of(utterance: Utterance, sound: Sound) -> Iterator[np.ndarray]:
    """A segment is held against its file's length only if it comes up short, since measuring may take a pass."""
    start, wanted, count = round((utterance.offset or 0) * sound.rate), round(utterance.duration * sound.rate), 0
    _check_size(sound, wanted)
    if utterance.offset is None and sound.frames:
        check_span(utterance, sound.frames / sound.rate)
    for block in sound.blocks(start, None if utterance.offset is None else start + wanted):
        count += len(block)
        yield block
    if count < wanted and sound.frames:
        check_span(utterance, sound.frames / sound.rate)
    if not count:
        span = f" from {utterance.offset:g} s on" if utterance.offset else ""
        raise BadRow("empty audio", f"{sound.name} holds no samples{span}.")


def _check_size(sound: Sound, frames: int) -> None:
    if frames > problems.MAX_CLIP_SECONDS * sound.rate or frames * sound.channels > problems.MAX_CLIP_SAMPLES:
        bounds = f"{problems.MAX_CLIP_SECONDS // 3600} hours or {problems.MAX_CLIP_SAMPLES:,} samples"
        raise BadRow("over a limit", f"{sound.name} is longer than the limit of {bounds}. Cut it into segments.")


def _joined(blocks: list[np.ndarray]) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def read_record(utterance: Utterance) -> bytes:
    """The audio file inside an utterance's shard record."""
    assert utterance.record is not None
    start, size = utterance.record
    try:
        record = files.read_range(utterance.audio_filepath, start, size)
        return tfrecord.bytes_feature(tfrecord.unframe(record), "audio")
    except (OSError, ValueError) as error:
        where = f"the record at byte {start} of {utterance.audio_filepath}"
        raise BadRow("damaged shard", f"{where} cannot be read: {error}. Copy or write the shard again.") from error


def read_header(source: str | bytes) -> Header:
    """Measures a file, given its path or its bytes, without decoding it."""
    return Header(*measure(source))


def check_span(utterance: Utterance, seconds: float) -> None:
    """Refuses an utterance that does not fit its file, which is `seconds` long."""
    path, start, duration = utterance.audio_filepath or "the audio", utterance.offset, utterance.duration
    if start is None:
        if abs(duration - seconds) > problems.DURATION_TOLERANCE:
            hint = " To use only its beginning, give an offset of 0." if duration < seconds else ""
            raise BadRow("wrong duration", f"{path} is {seconds:.2f} s long, but the row says {duration:.2f} s.{hint}")
    elif start >= seconds or start + duration > seconds + problems.DURATION_TOLERANCE:
        span = f"{start:.2f} s to {start + duration:.2f} s"
        raise BadRow("wrong duration", f"{path} is {seconds:.2f} s long, but the row asks for {span}.")


def _resolved(source: Source) -> Source:
    return source if isinstance(source, bytes | NamedFile) else files.resolve(source)
