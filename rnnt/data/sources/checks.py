"""The cheap checks, which turn rows into utterances without decoding any audio."""

import functools
import re
from collections.abc import Iterator, Sequence

from rnnt.data import limits
from rnnt.data.audio import reading as audio
from rnnt.data.corpus import Utterance
from rnnt.data.problems import BadRow, Problem
from rnnt.data.row_audio import RowAudio
from rnnt.data.sources.cache import Cache
from rnnt.data.sources.columns import pick_extras
from rnnt.data.sources.locate import Located, Locator
from rnnt.data.sources.overlaps import watch_overlaps
from rnnt.data.sources.rows import Row, Rows
from rnnt.data.sources.unused import watch_unused
from rnnt.system import files, parallel

_SURROGATE = re.compile("[\ud800-\udfff]")


class RowChecker:
    """Finds each row's audio, measures it where the row gives no duration, and refuses what cannot be right.

    Args:
        folder: Where the source is, for its relative paths.
        audio_root: Where the audio is, if the paths miss it.
        durations: Holds the lengths of the files that were measured before.
        columns: The extra columns to pick, or None for all.
    """

    def __init__(self, folder: str, audio_root: str | None, durations: Cache, columns: Sequence[str] | None) -> None:
        self._locator = Locator(folder, audio_root)
        self._remote = files.is_remote(folder) or files.is_remote(audio_root or "")
        self._durations, self._columns = durations, columns
        self._file_seconds = functools.lru_cache(maxsize=1 << 12)(self._measure)
        self._rate = functools.lru_cache(maxsize=1 << 12)(_sample_rate)
        self._channels = functools.lru_cache(maxsize=1 << 12)(lambda path: audio.read_header(path).channels)

    def check(self, rows: Rows) -> Iterator[Utterance | Problem]:
        """Yields one result for each row. An utterance's id is empty where its row gives none."""
        for block in parallel.blocks(watch_unused(watch_overlaps(rows), self._columns or ()), 1024):
            # Threads hide the wait for headers and for remote storage, but would slow a local `stat` down.
            waits = self._remote or any(isinstance(row, Row) and row.audio and row.duration is None for row in block)
            yield from (parallel.thread_map if waits and len(block) > 1 else map)(self._check, block)

    def _check(self, row: Row | Problem) -> Utterance | Problem:
        if isinstance(row, Problem):
            return row
        try:
            return self._utterance(row)
        except BadRow as bad:
            return bad.at(row.origin)

    def _utterance(self, row: Row) -> Utterance:
        recording = row.row_audio or self._find_file(row.audio)
        path = recording.path if isinstance(recording, Located) else ""
        if row.in_samples:
            row = self._in_seconds(row, recording)
        duration = self._seconds_after(recording, row.offset or 0.0) if row.duration is None else row.duration
        offset = None if row.duration is None and not row.offset else row.offset
        channel = None if row.channel_if_several and self._channels(path) == 1 else row.channel
        extras = pick_extras(row.columns, row.speaker, self._columns)
        utterance = Utterance(
            row.id or "", path, duration, row.text, offset, channel, row.speaker, row.origin, row.record, extras,
            row.row_audio,
        )  # fmt: skip
        if offset or row.row_audio or row.in_samples:  # Segments share their recordings, so this opens few files.
            audio.check_span(utterance, self._seconds(recording))
        _check_plausible(utterance)
        return utterance

    def _in_seconds(self, row: Row, recording: Located | RowAudio) -> Row:
        """Converts times that count samples. Those that span the whole recording make no segment."""
        rate = self._rate(recording)
        offset, duration = (None if count is None else count / rate for count in (row.offset, row.duration))
        if not offset and duration and abs(duration - self._seconds(recording)) < 2 / rate:
            offset = duration = None
        return row._replace(offset=offset, duration=duration)

    def _find_file(self, written: str) -> Located:
        file = self._locator.find(written)
        if not file.size:
            raise BadRow("empty audio", f"{file.path} is an empty file.")
        return file

    def _seconds(self, recording: Located | RowAudio) -> float:
        return self._file_seconds(recording) if isinstance(recording, Located) else recording.seconds

    def _seconds_after(self, recording: Located | RowAudio, offset: float) -> float:
        seconds = self._seconds(recording)
        if offset >= seconds:
            name = recording.path if isinstance(recording, Located) else "the audio"
            raise BadRow("wrong duration", f"{name} is {seconds:.2f} s long, but the row starts at {offset:g} s.")
        return round(seconds - offset, 9) if offset else seconds

    def _measure(self, file: Located) -> float:
        return self._durations.get((file, audio.READER_VERSION), lambda: audio.read_header(file.path).seconds)


def _sample_rate(recording: Located | RowAudio) -> int:
    path, row_audio = (recording.path, None) if isinstance(recording, Located) else ("", recording)
    return audio.read_native(Utterance("", path, duration=0.01, text="", offset=0.0, row_audio=row_audio))[1]


def _check_plausible(utterance: Utterance) -> None:
    duration, text = utterance.duration, utterance.text
    if not duration:
        raise BadRow("wrong duration", "the duration is 0. Give the true one, or none to have it measured.")
    if duration > limits.MAX_CLIP_SECONDS:
        limit = f"{limits.MAX_CLIP_SECONDS // 3600} hours"
        raise BadRow("over a limit", f"the clip lasts {duration:,.0f} s, and the limit is {limit}. Cut it up.")
    if len(text) > limits.FREE_CHARACTERS + limits.MAX_CHARACTERS_PER_SECOND * duration:
        raise BadRow("long transcript", f"nobody says {len(text):,} characters in {duration:.2f} s: {text!r:.60}")
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRow("malformed row", f"the text holds half of a surrogate pair: {text!a:.60}")
