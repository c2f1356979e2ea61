"""The checks that turn rows into utterances without decoding audio: fields, duplicates and overlaps."""

import functools
import logging
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rnnt.data import problems
from rnnt.data.audio import read as audio
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.problems import BadRow, Problem
from rnnt.data.row_audio import RowAudio
from rnnt.data.sources.audio_paths import Located, Locator, split_kind
from rnnt.data.sources.fields import (
    Row,
    Rows,
    find_fields,
    is_loose_pair,
    is_time,
    looks_like_time,
    pick_extras,
    simplify,
)
from rnnt.system import files, parallel
from rnnt.system.cache import Cache

_log = logging.getLogger(__name__)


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
    if duration > problems.MAX_CLIP_SECONDS:
        limit = f"{problems.MAX_CLIP_SECONDS // 3600} hours"
        raise BadRow("over a limit", f"the clip lasts {duration:,.0f} s, and the limit is {limit}. Cut it up.")
    if len(text) > problems.FREE_CHARACTERS + problems.MAX_CHARACTERS_PER_SECOND * duration:
        raise BadRow("long transcript", f"nobody says {len(text):,} characters in {duration:.2f} s: {text!r:.60}")
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRow("malformed row", f"the text holds half of a surrogate pair: {text!a:.60}")


_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_MOST_LAYOUTS = 100


def watch_unused(rows: Rows, wanted: Iterable[str]) -> Rows:
    """Passes `rows` on, and warns once of each unused column of times, and of rows that belong to several splits.

    Args:
        wanted: The extra columns that were asked for by name, which are therefore used.
    """
    layouts: dict[tuple[str, ...], list[str]] = {}
    settled = set(map(simplify, wanted))
    in_column, in_path = _Splits(), _Splits()
    for row in rows:
        if not isinstance(row, Problem) and row.columns and not row.record:
            if (names := tuple(row.columns)) not in layouts and len(layouts) < _MOST_LAYOUTS:
                layouts[names] = _suspects(names)
            for name in layouts.get(names, ()):
                if (simple := simplify(name)) in settled:
                    continue
                if simple in _SPLIT_COLUMNS:
                    in_column.add(str(row.columns[name]), f"the column {name!r}", row.origin)
                elif _warns_of_time(row, name):
                    settled.add(simple)
            if "/" in row.audio:
                in_path.add(row.audio.partition("/")[0], "the audio's folder", row.origin)
        yield row


class _Splits:
    """The kinds of split that rows have named. The second gets a warning."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def add(self, name: str, source: str, origin: str) -> None:
        if len(self._kinds) < 2 and (kind := split_kind(name)):
            self._kinds.add(kind)
            if len(self._kinds) == 2:
                _log.warning(
                    "%s: %s names several splits (%s), and all are read. Put each split in a file of its own.",
                    origin, source, ", ".join(sorted(self._kinds)),
                )  # fmt: skip


def _suspects(names: tuple[str, ...]) -> list[str]:
    used = set(find_fields(names).values())
    others = (name for position, name in enumerate(names) if position not in used)
    return [name for name in others if simplify(name) in _SPLIT_COLUMNS or looks_like_time(name, simplify(name))]


def _warns_of_time(row: Row, name: str) -> bool:
    value = row.columns[name]
    has_digit = any(map(str.isdigit, value)) if isinstance(value, str) else value is not None
    if not has_digit or (is_loose_pair(simplify(name)) and not is_time(value)):
        return False
    read = "the whole file is read" if row.offset is None else "the row's other times are used"
    _log.warning(
        "%s: the column %r looks like a time, but is not used: %s. A segment's times are named start and end, "
        "with any unit as in start_ms.", row.origin, name, read,
    )  # fmt: skip
    return True


def distinct_corpus(utterances: Iterable[tuple[int, Utterance]], problems: list[Problem]) -> tuple[Corpus, np.ndarray]:
    """Collects utterances, each given with the number of its file, and adds their duplicates to `problems`.

    The same audio twice is a duplicate, and so is an id that one file gives twice. An empty id is made from the name
    of the audio file. Ids that clash only because of that, or across files, are told apart as "a", "a~2", "a~3".

    Returns:
        The corpus, and [N] the file number of each of its utterances.
    """
    # Only hashes are kept for every row. The few rows whose hashes meet are then compared in full.
    file_numbers, given, id_hashes, audio_hashes = array("i"), array("b"), array("q"), array("q")

    def named() -> Iterator[Utterance]:
        for file_number, utterance in utterances:
            file_numbers.append(file_number)
            given.append(bool(utterance.id))
            result = utterance if utterance.id else Utterance(_make_id(utterance), *utterance[1:])
            id_hashes.append(hash(result.id))
            audio_hashes.append(hash(_listed_audio(result)))
            yield result

    corpus = Corpus(named())
    distinct = np.ones(len(corpus), bool)
    for row, first in _repeats(_clashing(audio_hashes), lambda row: _listed_audio(corpus[row])):
        distinct[row] = False
        problems.append(_duplicate(corpus[row], f"this audio of {corpus[row].audio_filepath}", corpus[first]))
    clashing = [row for row in _clashing(id_hashes) if distinct[row]]
    for row, first in _repeats((r for r in clashing if given[r]), lambda row: (file_numbers[row], corpus[row].id)):
        distinct[row] = False
        problems.append(_duplicate(corpus[row], f"the id {corpus[row].id!r}", corpus[first]))
    if new_ids := _tell_apart(corpus, [row for row in clashing if distinct[row]]):
        corpus = Corpus(u._replace(id=new_ids[row]) if row in new_ids else u for row, u in enumerate(corpus))
    return corpus.select(distinct), np.asarray(file_numbers)[distinct]


def _listed_audio(utterance: Utterance) -> Hashable:
    """Two rows that hold equal samples are no duplicates, just as two equal files are none."""
    return utterance.origin if utterance.row_audio else utterance.audio_key


def _make_id(utterance: Utterance) -> str:
    name = os.path.splitext(utterance.audio_filepath.rpartition("/")[2])[0]
    start = f"-{utterance.offset:.3f}" if utterance.offset else ""
    return name + start + ("" if utterance.channel is None else f"-ch{utterance.channel}")


def _clashing(hashes: "array[int]") -> list[int]:
    """The rows whose hash is also another row's, in order."""
    values = np.asarray(hashes)
    ordered = np.sort(values)
    return np.flatnonzero(np.isin(values, ordered[1:][ordered[1:] == ordered[:-1]])).tolist()


def _repeats(rows: Iterable[int], key: Callable[[int], Hashable]) -> Iterator[tuple[int, int]]:
    """Each row whose key an earlier row has, and the first such row."""
    firsts: dict[Hashable, int] = {}
    return ((row, first) for row in rows if (first := firsts.setdefault(key(row), row)) != row)


def _duplicate(utterance: Utterance, what: str, first: Utterance) -> Problem:
    return Problem(utterance.origin, "duplicate", f"{what} is already listed at {first.origin}.")


def _tell_apart(corpus: Corpus, rows: list[int]) -> dict[int, str]:
    """A new id for each of `rows` whose id an earlier one has."""
    taken = set(corpus.ids()) if rows else set()
    suffixes: dict[str, int] = {}
    new_ids = {}
    for row, _ in _repeats(rows, lambda row: corpus[row].id):
        name = new_id = corpus[row].id
        while new_id in taken:
            suffixes[name] = suffixes.get(name, 1) + 1
            new_id = f"{name}~{suffixes[name]}"
        new_ids[row] = new_id
    return new_ids


class _Span(NamedTuple):
    start: float
    end: float
    channel: int | None
    position: int
    name: str


def without_overlaps(read: Callable[[], Iterable[Row | Problem]]) -> Rows:
    """The rows of `read`, which is called twice, with a problem for each that overlaps another on its channel."""
    by_file = defaultdict(list)
    for position, row in enumerate(read()):
        if isinstance(row, Row):
            start = row.offset or 0.0
            end = math.inf if row.duration is None else start + row.duration
            by_file[row.audio].append(_Span(start, end, row.channel, position, row.id or row.origin))
    rivals = {position: rival for spans in by_file.values() for position, rival in _rivals(spans).items()}
    for position, row in enumerate(read()):
        if rival := rivals.get(position):
            yield Problem(
                row.origin,
                "overlapping speech",
                f"the segment overlaps {rival.name!r} ({rival.start:g} s to {rival.end:g} s) on the same channel, "
                "so its audio holds words that its text lacks. Give each its own channel, or merge the two.",
            )
        else:
            yield row


def watch_overlaps(rows: Rows) -> Rows:
    """Passes `rows` on, and then warns if segments of one channel overlap, unless they are known to be one speaker's.

    In a list of utterances an overlap may be meant, as in the test sets of meetings, so it makes no bad row.
    """
    tracks: defaultdict[tuple[str, int | None], array[float]] = defaultdict(lambda: array("d"))
    speakers: dict[str | None, float] = {None: math.nan}
    for row in rows:
        if isinstance(row, Row) and row.offset is not None and row.duration and row.audio and not row.in_samples:
            speaker = speakers.setdefault(row.speaker, len(speakers))
            tracks[row.audio, row.channel].extend((row.offset, row.offset + row.duration, speaker))
        yield row
    found = [(audio, start) for (audio, _), spans in tracks.items() if len(spans) > 3 for start in _crosstalk(spans)]
    if found:
        _log.warning(
            "%s: segments overlap on one channel at %g s (%d overlap%s in all), so their audio may hold words that "
            "their text lacks. If each speaker has a channel, give it.", *found[0], len(found), "s" * (len(found) > 1),
        )  # fmt: skip


def _crosstalk(spans: "array[float]") -> list[float]:
    """The start of each (start, end, speaker) that begins before another speaker's has ended."""
    found, reach, holder = [], 0.0, math.nan
    for start, end, speaker in sorted(np.reshape(spans, (-1, 3)).tolist()):
        if speaker != holder and min(reach, end) - start > problems.DURATION_TOLERANCE:
            found.append(start)
        if end > reach:
            reach, holder = end, speaker
    return found


def _rivals(spans: list[_Span]) -> dict[int, _Span]:
    """For the position of each span that overlaps another, one such other. No channel stands for all of them."""
    rivals: dict[int, _Span] = {}
    latest: dict[int | None, _Span] = {}
    for span in sorted(spans, key=lambda span: span.start):
        for channel, other in latest.items():
            shared = channel is None or span.channel in (None, channel)
            if shared and min(other.end, span.end) - span.start > problems.DURATION_TOLERANCE:
                rivals[span.position], rivals[other.position] = other, span
        latest[span.channel] = max(latest.get(span.channel, span), span, key=lambda span: span.end)
    return rivals
