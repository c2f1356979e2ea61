"""Audio files, segments, shard records and Python rows, as mono float32 samples. Every function is thread-safe."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnnt.data import limits, tfrecord
from rnnt.data.audio.samples import BlockConverter, as_frames, pick_channel, resample, to_mono
from rnnt.data.audio.sound_file import decode_frames, open_sound
from rnnt.data.corpus import Utterance
from rnnt.data.problems import BadRow
from rnnt.data.row_audio import Waveform
from rnnt.system import files

_DECODABLE = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".nist", ".aif", ".aiff", ".au", ".caf", ".w64")
EXTENSIONS = (*_DECODABLE, ".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr")
"""What counts as audio in a folder. The kinds that do not decode deserve an error rather than silence."""

_BLOCK_FRAMES = 1 << 19


class Header(NamedTuple):
    """What an audio file says about itself."""

    seconds: float
    channels: int


def read_audio(source: str | bytes, sample_rate: int) -> np.ndarray:
    """Decodes a whole audio file, mixes it down and resamples it.

    Args:
        source: The file's path or its bytes, in any format that soundfile reads.
        sample_rate: The rate of the result, in hertz.

    Returns:
        [samples] float32, with full scale at 1.

    Raises:
        UserError: If the file is missing, empty, truncated, in an unknown format or over a limit.
    """
    with open_sound(_resolved(source)) as (sound, name):
        return resample(decode_frames(sound, name, 0, sound.frames, None), sound.samplerate, sample_rate)


def read_blocks(source: str | bytes, sample_rate: int) -> Iterator[np.ndarray]:
    """Decodes a file of any length in bounded memory. The arguments and errors are those of `read_audio`.

    Yields:
        [samples] float32 blocks, which together are the whole recording. A file without samples is no error here.
    """
    with open_sound(_resolved(source), may_be_empty=True) as (sound, name):
        converter = BlockConverter(sound.samplerate, sample_rate)
        # Equal blocks, since a short last one might hold nothing but the padding that an MP3's header counts.
        bounds = np.linspace(0, sound.frames, -(-sound.frames // _BLOCK_FRAMES) + 1).round().astype(int).tolist()
        for start, stop in itertools.pairwise(bounds):
            yield converter.convert(decode_frames(sound, name, start, stop, None))
        yield converter.flush()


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
    try:
        content = stored_audio(utterance)
        if isinstance(content, Waveform):
            return _cut_waveform(utterance, content), content.sample_rate
        with open_sound(content) as (sound, name):
            start, stop = _frame_range(utterance, sound.frames, sound.samplerate)
            return decode_frames(sound, name, start, stop, utterance.channel), sound.samplerate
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


def _frame_range(utterance: Utterance, frames: int, rate: int) -> tuple[int, int]:
    check_span(utterance, frames / rate)
    if utterance.offset is None:
        return 0, frames
    start = round(utterance.offset * rate)
    return start, min(frames, start + round(utterance.duration * rate))


def _cut_waveform(utterance: Utterance, waveform: Waveform) -> np.ndarray:
    samples = as_frames(*waveform)
    start, stop = _frame_range(utterance, len(samples), waveform.sample_rate)
    if start == stop:
        raise BadRow("empty audio", f"the array holds no samples from {utterance.offset} s on.")
    return to_mono(pick_channel(samples[start:stop], utterance.channel, "the array"), "the array")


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


def read_header(source: str | bytes) -> Header:
    """Measures a file, given its path or its bytes, without decoding it."""
    with open_sound(source) as (sound, _):
        return Header(sound.frames / sound.samplerate, sound.channels)


def check_span(utterance: Utterance, seconds: float) -> None:
    """Refuses an utterance that does not fit its file, which is `seconds` long."""
    path, start, duration = utterance.audio_filepath or "the audio", utterance.offset, utterance.duration
    if start is None:
        if abs(duration - seconds) > limits.DURATION_TOLERANCE:
            hint = " To use only its beginning, give an offset of 0." if duration < seconds else ""
            raise BadRow("wrong duration", f"{path} is {seconds:.2f} s long, but the row says {duration:.2f} s.{hint}")
    elif start >= seconds or start + duration > seconds + limits.DURATION_TOLERANCE:
        span = f"{start:.2f} s to {start + duration:.2f} s"
        raise BadRow("wrong duration", f"{path} is {seconds:.2f} s long, but the row asks for {span}.")


def _resolved(source: str | bytes) -> str | bytes:
    return source if isinstance(source, bytes) else files.resolve(source)
