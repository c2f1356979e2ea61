"""The log of audio that fails while a command works its way through a corpus."""

import logging
import threading
from collections import Counter

from rnnt.data.problems import BadRow
from rnnt.errors import UserError

_log = logging.getLogger(__name__)
_SHOWN = 3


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
        if count <= _SHOWN:
            _log.log(self._level, "%s%s", self._prefix, error)
        elif count == _SHOWN + 1:
            _log.log(self._level, "More of this kind (%s) are only counted. %s", kind, self._listing)
        elif str(count).rstrip("0") == "1":
            _log.log(self._level, "Left out so far: %s (%s).", f"{count:,}", kind)

    def summarize(self) -> None:
        """Logs the number of each kind, if some errors were not shown."""
        if any(count > _SHOWN for count in self._counts.values()):
            kinds = ", ".join(f"{kind}: {count:,}" for kind, count in self._counts.most_common())
            _log.log(self._level, "Left out in all: %s (%s).", f"{self._counts.total():,}", kinds)
