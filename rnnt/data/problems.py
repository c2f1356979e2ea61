"""What is wrong with a row, and what happens to a corpus that has such rows."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnt.errors import UserError

_log = logging.getLogger(__name__)
_SHOWN = 10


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


def _count_problems(problems: Sequence[Problem]) -> str:
    """Such as "3 bad rows (missing audio: 2, duplicate: 1)"."""
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in Counter(p.kind for p in problems).most_common())
    return f"{len(problems):,} bad row{'s' * (len(problems) != 1)} ({kinds})"


def refuse_or_skip(problems: Sequence[Problem], skip_bad: bool, shown: int = _SHOWN) -> None:
    """Raises one error that lists the first `shown` problems or, with `skip_bad`, logs the same list."""
    if not problems:
        return
    lines = [str(problem) for problem in problems[:shown]]
    if len(problems) > shown:
        lines.append(f"... and {len(problems) - shown:,} more, which `rnnt prepare --data ...` lists.")
    listing = "\n".join(lines)
    if skip_bad:
        _log.warning("%s\nSkipped %s.", listing, _count_problems(problems))
        return
    rows, them = ("row", "it") if len(problems) == 1 else ("rows", "them")
    raise UserError(
        f"{_count_problems(problems)}:\n{listing}\nCorrect the {rows}, or pass --skip_bad to leave {them} out."
    )
