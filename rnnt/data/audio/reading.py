"""Audio files, segments of them and shard records, as mono float32 samples. Every function is thread-safe."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnnt.data import limits, tfrecord
from rnnt.data.audio.samples import BlockConverter, resample
from rnnt.data.audio.sound_file import decode_frames, open_sound
from rnnt.data.corpus import Utterance
from rnnt.data.problems import BadRow
from rnnt.system import files

_DECODABLE = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".nist", ".aif", ".aiff", ".au", ".caf", ".w64")
EXTENSIONS = (*_DECODABLE, ".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr")
"""What counts as audio in a folder. The kinds that do not decode deserve an error rather than silence."""

_BLOCK_FRAMES = 1 << 19


class Header(NamedTuple):
    seconds: float
    channels: int


def read_audio(source: str | bytes, sample_rate: int) -> np.ndarray:
    """Decodes a file, given its path or its bytes, to [samples] float32: mixed down and resampled."""
    with open_sound(_resolved(source)) as (sound, name):
        return resample(decode_frames(sound, name, 0, sound.frames, None), sound.samplerate, sample_rate)


def read_blocks(source: str | bytes, sample_rate: int) -> Iterator[np.ndarray]:
    """What `read_audio` gives, a block at a time. A sound file that holds no samples is no error here."""
    with open_sound(_resolved(source), may_be_empty=True) as (sound, name):
        converter = BlockConverter(sound.samplerate, sample_rate)
        # Equal blocks, since a short last one might hold nothing but the padding that an MP3's header counts.
        bounds = np.linspace(0, sound.frames, -(-sound.frames // _BLOCK_FRAMES) + 1).round().astype(int).tolist()
        for start, stop in itertools.pairwise(bounds):
            yield converter.convert(decode_frames(sound, name, start, stop, None))
        yield converter.flush()


def read_utterance(utterance: Utterance, sample_rate: int) -> np.ndarray:
    """Decodes an utterance to [samples] float32. Its length is within `DURATION_TOLERANCE` of its duration."""
    samples, rate = read_native(utterance)
    return resample(samples, rate, sample_rate)


def read_native(utterance: Utterance) -> tuple[np.ndarray, int]:
    """An utterance's mono samples at the rate of its file, and that rate."""
    try:
        with open_sound(utterance.audio_filepath if utterance.record is None else read_record(utterance)) as (
            sound,
            name,
        ):
            check_span(utterance, sound.frames / sound.samplerate)
            start, stop = 0, sound.frames
            if utterance.offset is not None:
                start = round(utterance.offset * sound.samplerate)
                stop = min(stop, start + round(utterance.duration * sound.samplerate))
            return decode_frames(sound, name, start, stop, utterance.channel), sound.samplerate
    except BadRow as bad:
        raise BadRow(bad.problem.kind, bad.problem.message, utterance.origin) from bad


def read_record(utterance: Utterance) -> bytes:
    """The audio file inside an utterance's shard record."""
    assert utterance.record is not None
    start, size = utterance.record
    try:
        with files.open_binary(utterance.audio_filepath) as shard:
            shard.seek(start)
            return tfrecord.bytes_feature(tfrecord.unframe(shard.read(size)), "audio")
    except (OSError, ValueError) as error:
        where = f"the record at byte {start} of {utterance.audio_filepath}"
        raise BadRow("damaged shard", f"{where} cannot be read: {error}. Copy or write the shard again.") from error


def read_header(path: str) -> Header:
    with open_sound(path) as (sound, _):
        return Header(sound.frames / sound.samplerate, sound.channels)


def check_span(utterance: Utterance, seconds: float) -> None:
    """Refuses an utterance that does not fit its file, which is `seconds` long."""
    path, start, duration = utterance.audio_filepath, utterance.offset, utterance.duration
    if start is None:
        if abs(duration - seconds) > limits.DURATION_TOLERANCE:
            hint = " To use only its beginning, give an offset of 0." if duration < seconds else ""
            raise BadRow("wrong duration", f"{path} is {seconds:.2f} s long, but the row says {duration:.2f} s.{hint}")
    elif start >= seconds or start + duration > seconds + limits.DURATION_TOLERANCE:
        span = f"{start:.2f} s to {start + duration:.2f} s"
        raise BadRow("wrong duration", f"{path} is {seconds:.2f} s long, but the row asks for {span}.")


def _resolved(source: str | bytes) -> str | bytes:
    return source if isinstance(source, bytes) else files.resolve(source)
