"""The cheap checks, which turn rows into utterances without decoding any audio."""

import functools
import re
from collections.abc import Iterator

from rnnt.data import limits
from rnnt.data.audio import reading as audio
from rnnt.data.corpus import Utterance
from rnnt.data.problems import BadRow, Problem
from rnnt.data.sources.cache import Cache
from rnnt.data.sources.locate import Located, Locator
from rnnt.data.sources.rows import Row, Rows
from rnnt.system import files, parallel

_SURROGATE = re.compile("[\ud800-\udfff]")


class RowChecker:
    """Finds each row's audio, measures it where the row gives no duration, and refuses what cannot be right."""

    def __init__(self, folder: str, audio_root: str | None, durations: Cache) -> None:
        self._locator = Locator(folder, audio_root)
        self._remote = files.is_remote(folder) or files.is_remote(audio_root or "")
        self._durations = durations
        self._seconds = functools.lru_cache(maxsize=1 << 12)(self._measure)
        self._channels = functools.lru_cache(maxsize=1 << 12)(lambda path: audio.read_header(path).channels)

    def check(self, rows: Rows) -> Iterator[Utterance | Problem]:
        """One result for each row. An utterance's id is empty where its row gives none."""
        for block in parallel.blocks(rows, 1024):
            # Threads hide the wait for headers and for remote storage, but would slow a local `stat` down.
            waits = self._remote or any(isinstance(row, Row) and row.duration is None for row in block)
            yield from (parallel.thread_map if waits and len(block) > 1 else map)(self._check, block)

    def _check(self, row: Row | Problem) -> Utterance | Problem:
        if isinstance(row, Problem):
            return row
        try:
            return self._utterance(row)
        except BadRow as bad:
            return bad.at(row.origin)

    def _utterance(self, row: Row) -> Utterance:
        file = self._locator.find(row.audio)
        if not file.size:
            raise BadRow("empty audio", f"{file.path} is an empty file.")
        duration = self._rest(file, row.offset or 0.0) if row.duration is None else row.duration
        offset = None if row.duration is None and not row.offset else row.offset
        channel = None if row.channel_if_several and self._channels(file.path) == 1 else row.channel
        utterance = Utterance(
            row.id or "", file.path, duration, row.text, offset, channel, row.speaker, row.origin, row.record
        )
        if offset:  # Segments share their recordings, so this opens few files.
            audio.check_span(utterance, self._seconds(file))
        _check_plausible(utterance)
        return utterance

    def _rest(self, file: Located, offset: float) -> float:
        """The seconds from `offset` to the end of a file."""
        seconds = self._seconds(file)
        if offset >= seconds:
            raise BadRow("wrong duration", f"{file.path} is {seconds:.2f} s long, but the row starts at {offset:g} s.")
        return round(seconds - offset, 9) if offset else seconds

    def _measure(self, file: Located) -> float:
        return self._durations.get(file, lambda: audio.read_header(file.path).seconds)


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
