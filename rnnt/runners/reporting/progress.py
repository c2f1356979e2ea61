"""Writers for a run's numbers: to metrics.jsonl and TensorBoard, and to the terminal."""

import contextlib
import logging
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
    """Returns one line on what `summarize` gave."""
    return (
        f"WER {scores['wer']:.2%}, CER {scores['cer']:.2%}, loss {scores['loss']:.3f} "
        f"({scores['utterances']:,} utterances, {scores['words']:,} words)"
    )
