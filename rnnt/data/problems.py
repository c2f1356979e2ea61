"""What is wrong with a row or a recording, and how that is told: each cause once, with a count and the first rows."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnt.errors import UserError

_log = logging.getLogger(__name__)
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
