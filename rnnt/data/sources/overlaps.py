"""Finds segments that share their audio, so that each holds speech which its transcript lacks."""

import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from rnnt.data import limits
from rnnt.data.problems import Problem
from rnnt.data.sources.rows import Row, Rows

_log = logging.getLogger(__name__)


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
        if speaker != holder and min(reach, end) - start > limits.DURATION_TOLERANCE:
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
            if shared and min(other.end, span.end) - span.start > limits.DURATION_TOLERANCE:
                rivals[span.position], rivals[other.position] = other, span
        latest[span.channel] = max(latest.get(span.channel, span), span, key=lambda span: span.end)
    return rivals
