"""Opens an audio file with the decoder that reads all of it: libsndfile where that can, and FFmpeg otherwise."""

import contextlib
import io
import math
import re
from collections.abc import Iterator
from typing import BinaryIO

import av
import soundfile

from rnnt.data import limits
from rnnt.data.audio.media_file import MediaFile
from rnnt.data.audio.sound import NamedFile, Sound, Source, in_command, truncated, warn_if_joined
from rnnt.data.audio.sound_file import SoundFile
from rnnt.data.problems import BadRow, Warn, ignore
from rnnt.system import files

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
            if other and abs(other.frames / other.rate - seconds) <= limits.DURATION_TOLERANCE:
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
    return media.packets.seconds > sound.frames / sound.rate + limits.DURATION_TOLERANCE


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
