"""Limits on input, what is wrong with a row or a recording, and how that is reported."""

import logging
import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnt.errors import UserError

_log = logging.getLogger(__name__)


MAX_LINE_CHARACTERS = 16_000_000  # A Lhotse cut of a whole meeting, with word alignments, is a few million.
MAX_JSON_ARRAY_CHARACTERS = 256_000_000  # An array is held in memory whole; JSON Lines is streamed.
MAX_JSON_DEPTH = 64
MAX_GZIP_RATIO = 300  # Manifests shrink 5 to 50 times.
FREE_GZIP_CHARACTERS = 8_000_000  # The ratio applies past this much decompressed text.

MAX_CLIP_SECONDS = 12 * 3600
MAX_CLIP_SAMPLES = 1 << 32  # Over all channels.
MAX_CHANNELS = 64
MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 768_000

MAX_CHARACTERS_PER_SECOND = 50  # Fast speech is about 25.
FREE_CHARACTERS = 40  # The rate applies past this many characters.

DURATION_TOLERANCE = 0.15
"""Seconds by which a row may disagree with its audio: manifests round, and MP3 headers count the codec's padding."""


_SHOWN = 3  # Rows for each cause.
_CAUSES_SHOWN = 10
_PARTICULARS = re.compile(
    r"""^.* (?=\ does\ not\ exist | \ is\ not\ in\ | \ has\ no\ \w+\ in\ )  # The path or the id that is missing.
    | ^[^'"]*? \.[A-Za-z]\w+ (?=\ )                                        # A file, whose name may hold spaces.
    | '.*?(?:'|$) | ".*?" | \S*[\d/\\]\S* | \S+\.\w+                       # Values, numbers and further files.""",
    re.VERBOSE,
)
"""What differs between the messages of rows that have one cause."""
_warned: defaultdict[tuple[str, str], set[str]] = defaultdict(set)

Warn = Callable[[str, str], None]
"""Takes the kind and the message of a fault that does not stop the reading."""


class Problem(NamedTuple):
    """A bad row: where it is, a short name for its kind of fault, and sentences that give the cause."""

    origin: str
    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.message}" if self.origin else self.message


class BadRow(UserError):
    """A fault of one row, which leaves the other rows usable.

    Args:
        kind: A short name by which faults are counted, such as "missing audio".
        message: The cause and the fix.
        origin: Where the row is, such as "train.tsv, line 212", if the code that raises knows.
    """

    def __init__(self, kind: str, message: str, origin: str = "") -> None:
        super().__init__(kind, message, origin)
        self.problem = Problem(origin, kind, message)

    def __str__(self) -> str:
        return str(self.problem)

    def at(self, origin: str) -> Problem:
        """Returns this fault as a problem of the row at `origin`."""
        return self.problem._replace(origin=origin)


def origin_files(origins: Iterable[str]) -> Iterator[str]:
    """The file that each origin names: "train.tsv" for "train.tsv, line 212"."""
    return (re.sub(r"(?:, tier .*)?, [a-z]+ \d+$", "", origin) for origin in origins)


def ignore(kind: str, message: str) -> None:
    """The `Warn` for audio that is read again, or only measured."""


def log_once() -> Warn:
    """Returns the `Warn` for one recording, which logs the first fault of each kind."""
    kinds = set()

    def warn(kind: str, message: str) -> None:
        if kind not in kinds:
            kinds.add(kind)
            _log.warning("%s", message)

    return warn


def log_for_row(origin: str) -> Warn:
    """Returns the `Warn` for a row, which may be read every epoch. A corpus logs its first few rows of each kind."""

    def warn(kind: str, message: str) -> None:
        rows, row = _warned[kind, os.path.dirname(origin)], origin or message
        if row not in rows and len(rows) < _SHOWN:
            rows.add(row)
            more = " More such clips are not logged; `rnnt prepare` counts them." * (len(rows) == _SHOWN)
            _log.warning("%s%s", Problem(origin, kind, message), more)

    return warn


def count_problems(problems: Sequence[Problem], noun: str = "bad row") -> str:
    """Such as "3 bad rows (missing audio: 2, duplicate: 1)"."""
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in Counter(p.kind for p in problems).most_common())
    return f"{len(problems):,} {noun}{'s' * (len(problems) != 1)} ({kinds})"


def list_problems(problems: Sequence[Problem]) -> str:
    """A line for each problem. A cause that hits many rows is given once, with their number and the first of them."""
    causes = defaultdict(list)
    for problem in problems:
        causes[problem.kind, _PARTICULARS.sub("", problem.message)].append(problem)
    lines, shown, hidden = list[str](), Counter[str](), Counter[str]()
    for (kind, _), (first, *others) in causes.items():
        shown[kind] += 1
        if shown[kind] > _CAUSES_SHOWN:
            hidden[kind] += 1 + len(others)
        elif len(others) < _SHOWN:
            lines += map(str, [first, *others])
        else:
            origins = "; ".join(problem.origin for problem in others[:_SHOWN])
            lines.append(f"{first}\n  Likewise {len(others):,} more rows, first {origins}.")
    lines += [f"... and {count:,} more ({kind})." for kind, count in hidden.items()]
    if hidden or any(len(rows) > _SHOWN for rows in causes.values()):
        lines.append("`rnnt prepare --json --data ...` lists every row.")
    return "\n".join(lines)


def refuse_or_skip(problems: Sequence[Problem], skip_bad: bool) -> None:
    """Raises one error that lists the problems or, with `skip_bad`, logs the same list."""
    if not problems:
        return
    listing = list_problems(problems)
    if skip_bad:
        _log.warning("%s\nSkipped %s.", listing, count_problems(problems))
        return
    rows, them = ("row", "it") if len(problems) == 1 else ("rows", "them")
    raise UserError(
        f"{count_problems(problems)}:\n{listing}\nCorrect the {rows}, or pass --skip_bad to leave {them} out."
    )


_LOGGED_SKIPS = 3


class SkipLog:
    """Logs the first few errors of each kind, and after them only their number at each power of ten. Thread-safe.

    Args:
        prefix: Starts the line of an error.
        listing: A sentence that says how to see every error.
        level: Of the log's lines.
    """

    def __init__(
        self,
        prefix: str = "Skipping bad audio: ",
        listing: str = "`rnnt prepare --json` lists every bad row.",
        level: int = logging.WARNING,
    ) -> None:
        self._prefix, self._listing, self._level = prefix, listing, level
        self._counts, self._lock = Counter[str](), threading.Lock()

    def add(self, error: UserError) -> None:
        """Counts an error by its kind. Those that are no `BadRow` share one."""
        kind = error.problem.kind if isinstance(error, BadRow) else "other errors"
        with self._lock:
            self._counts[kind] += 1
            count = self._counts[kind]
        if count <= _LOGGED_SKIPS:
            _log.log(self._level, "%s%s", self._prefix, error)
        elif count == _LOGGED_SKIPS + 1:
            _log.log(self._level, "More of this kind (%s) are only counted. %s", kind, self._listing)
        elif str(count).rstrip("0") == "1":
            _log.log(self._level, "Left out so far: %s (%s).", f"{count:,}", kind)

    def summarize(self) -> None:
        """Logs the number of each kind, if some errors were not shown."""
        if any(count > _LOGGED_SKIPS for count in self._counts.values()):
            kinds = ", ".join(f"{kind}: {count:,}" for kind, count in self._counts.most_common())
            _log.log(self._level, "Left out in all: %s (%s).", f"{self._counts.total():,}", kinds)
