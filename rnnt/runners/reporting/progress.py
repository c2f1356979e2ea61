"""Where a run's numbers go: metrics.jsonl, TensorBoard and the terminal."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from rnnt.metrics import Row, append_metrics
from rnnt.runners.reporting.board import Board
from rnnt.runners.train_runner import Update

_log = logging.getLogger(__name__)


class MetricsLog:
    """Writes each row to a folder's metrics.jsonl, and its numbers to TensorBoard."""

    def __init__(self, folder: str) -> None:
        self._folder, self.board = folder, Board(folder)

    def write(self, row: Row) -> None:
        append_metrics(self._folder, row)
        self.board.scalars(row)


class Interval:
    """Sums over the updates between two log lines."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._weight = self._norms = self._audio = self._seconds = self._waited = 0.0
        self._applied = 0

    def add(self, update: Update, audio_seconds: float, seconds: float, waited: float) -> None:
        self._audio += audio_seconds
        self._seconds += seconds
        self._waited += waited
        for name, value in {"loss": update.loss, **update.terms}.items():
            self._sums[name] += value * update.weight if update.applied else 0.0
        if update.applied:
            self._weight += update.weight
            self._norms += update.grad_norm
            self._applied += 1

    def means(self) -> Row:
        """Of the applied updates; NaN if there was none."""
        return {
            **{name: total / (self._weight or math.nan) for name, total in self._sums.items()},
            "grad_norm": self._norms / (self._applied or math.nan),
            "audio_per_second": self._audio / self._seconds,
            "data_wait": self._waited / self._seconds,
        }


class Progress:
    """A bar on a terminal, and plain lines elsewhere."""

    def __init__(self, start: int, until: int, shown: bool) -> None:
        self._start, self._until, self._began = start, until, time.monotonic()
        self._bar = tqdm(initial=start, total=until, unit="update", disable=None if shown else True, dynamic_ncols=True)

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        if self._bar.disable:
            yield
            return
        from tqdm.contrib.logging import logging_redirect_tqdm  # Its import warns in a notebook without ipywidgets.

        with self._bar, logging_redirect_tqdm([logging.getLogger("rnnt")]):
            yield

    def advance(self) -> None:
        self._bar.update()

    def report(self, row: Mapping[str, Any]) -> None:
        text = f"loss {row['loss']:.3f}, {row['audio_per_second']:.0f} s of audio/s, data wait {row['data_wait']:.0%}"
        text += f", {row['skipped']} skipped" * bool(row["skipped"])
        self._bar.set_postfix_str(text, refresh=False)
        if self._bar.disable:
            left = (time.monotonic() - self._began) / (row["step"] - self._start) * (self._until - row["step"])
            _log.info("step %d/%d: %s, %s left", row["step"], self._until, text, tqdm.format_interval(left))


def describe_scores(scores: Mapping[str, float]) -> str:
    return (
        f"WER {scores['wer']:.2%}, CER {scores['cer']:.2%}, loss {scores['loss']:.3f} "
        f"({scores['utterances']:,} utterances, {scores['words']:,} words)"
    )
