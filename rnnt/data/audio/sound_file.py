"""Opens and decodes an audio file, and refuses the damage that libsndfile would pass over in silence."""

import contextlib
import io
import os
import re
import shlex
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import soundfile

from rnnt.data import limits
from rnnt.data.audio.samples import check_format, pick_channel, to_mono
from rnnt.data.problems import BadRow
from rnnt.system import files

_UNKNOWN_FRAMES = (1 << 63) - 1
_OGG_PAGE = b"OggS\0"
_OGG_PAGE_BYTES = 1 << 16
_MP3_WARM_UP_FRAMES = 1 << 14
_MP3_SYNC = re.compile(rb"\xff[\xe0-\xff]")
# libsndfile opens a cut-off uncompressed file as a shorter one, and says so only in its log.
_CUT_CHUNK = re.compile(r"^\s*(?:data|SSND|riff|Data Size) +: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_CHUNK_BYTES = 0x7FFF0000  # A writer that cannot seek back declares about 2 or 4 GiB.
_RF64_COUNTS = re.compile(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)")
_SPHERE_COUNT = re.compile(rb"sample_count -i (\d+)")


@contextlib.contextmanager
def open_sound(source: str | bytes, may_be_empty: bool = False) -> Iterator[tuple[soundfile.SoundFile, str]]:
    """Yields a sound whose header is in order, and a name for it. Failures to read it become `BadRow`."""
    name = "the audio" if isinstance(source, bytes) else source
    head = b""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else files.open_binary(source) as file:
            head = file.read(1024)
            if head.startswith(_OGG_PAGE) and not _ends_with_last_ogg_page(file):
                raise _truncated(name)
            local = isinstance(source, str) and not files.is_remote(source)
            with _sound_file(file, local) as sound:
                _check_header(sound, name, head)
                if not sound.frames and not may_be_empty:
                    raise BadRow("empty audio", f"{name} holds no samples.")
                yield sound, name
                if sound.format == "MP3" and sound.tell() == sound.frames:
                    _check_mp3_end(sound, name, file, os.lseek(file.fileno(), 0, os.SEEK_CUR) if local else file.tell())
    except FileNotFoundError as error:
        raise BadRow("missing audio", f"{name} does not exist.") from error
    except OSError as error:
        raise BadRow("unreadable audio", f"{name} cannot be read: {error.strerror or error}.") from error
    except soundfile.LibsndfileError as error:
        raise _undecodable(name, head, error.error_string) from error


def _sound_file(file: BinaryIO, local: bool) -> soundfile.SoundFile:
    if not local:
        file.seek(0)
        return soundfile.SoundFile(file)
    # With a descriptor of its own, libsndfile reads without calling back into Python, so threads run in parallel.
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return soundfile.SoundFile(os.dup(file.fileno()))


def _undecodable(name: str, head: bytes, reason: str) -> BadRow:
    if not head:
        return BadRow("empty audio", f"{name} is an empty file.")
    if head.startswith(b"NIST_1A") and b"shorten" in head:
        command = f"sph2pipe -f wav {shlex.quote(name)} converted.wav"
        return BadRow("undecodable audio", f"{name} is shorten-coded SPHERE. Convert it with: {command}")
    if head.startswith(b"version https://git-lfs"):
        return BadRow("undecodable audio", f"{name} is a Git LFS pointer. Fetch the audio with: git lfs pull")
    what = "is M4A or MP4" if head[4:8] == b"ftyp" else f"is damaged or in an unknown format ({reason.rstrip('.')})"
    return BadRow("undecodable audio", f"{name} {what}. {_convert_with_ffmpeg(name)}")


def _truncated(name: str) -> BadRow:
    return BadRow("truncated audio", f"{name} is truncated: its end is missing. Copy it again.")


def _convert_with_ffmpeg(name: str) -> str:
    return f"Convert it with: ffmpeg -i {shlex.quote(name)} converted.flac"


def _check_header(sound: soundfile.SoundFile, name: str, head: bytes) -> None:
    check_format(name, sound.samplerate, sound.channels)
    if _is_cut_off(sound, head):
        raise _truncated(name)
    if sound.frames == _UNKNOWN_FRAMES:
        raise BadRow("undecodable audio", f"{name} does not state its length. {_convert_with_ffmpeg(name)}")


def _check_mp3_end(sound: soundfile.SoundFile, name: str, file: BinaryIO, consumed: int) -> None:
    """Without a Xing header, libsndfile guesses the length from the first frame's bit rate, and stops there."""
    left = file.seek(0, os.SEEK_END) - consumed
    file.seek(consumed)
    seconds_left = left / consumed * sound.frames / sound.samplerate
    if _MP3_SYNC.match(file.read(2)) and seconds_left > 2 * limits.DURATION_TOLERANCE:
        fix = _convert_with_ffmpeg(name)
        raise BadRow("undecodable audio", f"{name} does not state its true length, so its end would be lost. {fix}")


def _ends_with_last_ogg_page(file: BinaryIO) -> bool:
    """Ogg states no length. A whole file ends in a whole page that has the end-of-stream flag."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _OGG_PAGE_BYTES))
    _, found, page = file.read().rpartition(_OGG_PAGE)
    if not found or len(page) < 22:
        return False
    flags, segments = page[0], page[21]
    return bool(flags & 4) and len(page) >= 22 + segments + sum(page[22 : 22 + segments])


def _is_cut_off(sound: soundfile.SoundFile, head: bytes) -> bool:
    if sound.format == "NIST":
        count = _SPHERE_COUNT.search(head)
        return count is not None and sound.frames < int(count[1])
    if sound.format == "RF64":
        counts = _RF64_COUNTS.search(sound.extra_info)
        return counts is not None and int(counts[1]) < int(counts[2])
    chunk = _CUT_CHUNK.search(sound.extra_info)
    return chunk is not None and int(chunk[2]) + 1 < int(chunk[1]) < _STREAMED_CHUNK_BYTES


def decode_frames(sound: soundfile.SoundFile, name: str, start: int, stop: int, channel: int | None) -> np.ndarray:
    """Frames `start` to `stop` of one channel, or of the mix of all."""
    frames, rate = stop - start, sound.samplerate
    if frames > limits.MAX_CLIP_SECONDS * rate or frames * sound.channels > limits.MAX_CLIP_SAMPLES:
        bounds = f"{limits.MAX_CLIP_SECONDS // 3600} hours or {limits.MAX_CLIP_SAMPLES:,} samples"
        raise BadRow("over a limit", f"{name} is longer than the limit of {bounds}. Cut it into segments.")
    # An MP3 frame borrows bits from the frames before it, so the first ones after a seek decode wrongly.
    warm_up = min(start, _MP3_WARM_UP_FRAMES) if sound.format == "MP3" else 0
    try:
        if start > warm_up:
            sound.seek(start - warm_up)
        samples = sound.read(warm_up + frames, dtype="float32", always_2d=True)[warm_up:]
    except soundfile.LibsndfileError as error:
        raise BadRow("truncated audio", f"{name} is truncated or damaged. Copy it again.") from error
    if frames - len(samples) > (limits.DURATION_TOLERANCE * rate if sound.format in ("MP3", "OGG") else 0):
        lengths = f"{(start + len(samples)) / rate:.2f} s of its {sound.frames / rate:.2f} s"
        fix = f"Copy it again. If it is whole, its header is wrong. {_convert_with_ffmpeg(name)}"
        raise BadRow("truncated audio", f"{name} is truncated: only {lengths} decode. {fix}")
    if not len(samples):
        raise BadRow("empty audio", f"{name} holds no samples from {start / rate:.2f} s to {stop / rate:.2f} s.")
    return to_mono(pick_channel(samples, channel, name), name)
