"""Finds segments that share their audio, so that each holds speech which its transcript lacks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rnnt.data import limits
from rnnt.data.problems import Problem
from rnnt.data.sources.rows import Row, Rows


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
