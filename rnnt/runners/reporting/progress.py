"""Writers for a run's numbers: to metrics.jsonl and TensorBoard, and to the terminal."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from rnnt.metrics import Row, append_metrics
from rnnt.runners.reporting.board import Board

_log = logging.getLogger(__name__)


class MetricsLog:
    """Writes each row to a folder's metrics.jsonl, and its numbers to TensorBoard."""

    def __init__(self, folder: str) -> None:
        self._folder, self.board = folder, Board(folder)

    def write(self, row: Row) -> None:
        append_metrics(self._folder, row)
        self.board.scalars(row)


class Progress:
    """A bar on a terminal, and plain lines elsewhere.

    The time left follows from the pace so far, evaluations and checkpoints included. Start-up and tracing are not.
    """

    def __init__(self, start: int, until: int, shown: bool) -> None:
        self._start, self._step, self._until = start, start, until
        self._last_end, self._timed_seconds, self._timed_updates = time.monotonic(), 0.0, 0
        self._text = ""
        self._bar = tqdm(
            initial=start,
            total=until,
            disable=None if shown else True,
            dynamic_ncols=True,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
        )

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        if self._bar.disable:
            yield
            return
        from tqdm.contrib.logging import logging_redirect_tqdm  # Its import warns in a notebook without ipywidgets.

        with self._bar, logging_redirect_tqdm([logging.getLogger("rnnt")]):
            yield

    def advance(self, traced: bool) -> None:
        """Counts an update that has just ended, and in which the step was `traced` or was not."""
        began, self._last_end = self._last_end, time.monotonic()
        if self._step > self._start and not traced:
            self._timed_seconds += self._last_end - began
            self._timed_updates += 1
        self._step += 1
        self._bar.set_postfix_str(self._status(), refresh=False)
        self._bar.update()

    def report(self, row: Mapping[str, Any]) -> None:
        text = f"loss {row['loss']:.3f}, {row['audio_per_second']:.1f} s of audio/s, data wait {row['data_wait']:.0%}"
        self._text = text + f", {row['skipped']} skipped" * bool(row["skipped"])
        self._bar.set_postfix_str(self._status(), refresh=False)
        if self._bar.disable:
            _log.info("step %d/%d: %s", row["step"], self._until, self._status())

    def _status(self) -> str:
        if not self._timed_updates:
            return self._text
        left = self._timed_seconds / self._timed_updates * (self._until - self._step)
        return f"{self._text}, {tqdm.format_interval(left)} left".removeprefix(", ")


def describe_scores(scores: Mapping[str, float]) -> str:
    """Returns one line on what `summarize` gave."""
    loss = "undefined" if math.isnan(scores["loss"]) else f"{scores['loss']:.3f}"
    return (
        f"WER {scores['wer']:.2%}, CER {scores['cer']:.2%}, loss {loss} "
        f"({scores['utterances']:,} utterances, {scores['words']:,} words)"
    )
