"""What TensorBoard shows of a run."""

import contextlib
import logging
import math
import os
import re
import tempfile
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.hparams import api as hparams
from tqdm import tqdm

from rnnt.data.corpus import Corpus
from rnnt.metrics import Row, append_metrics
from rnnt.runners.eval_runner import Inspector, Lattice
from rnnt.scoring.wer import Scored
from rnnt.system import files
from rnnt.system.files import as_os_error

_log = logging.getLogger(__name__)


_PICTURE_SIZE = 240, 720
_REMOTE_FILE_BYTES = 1 << 17  # An object cannot grow, so each write sends its whole file again.
_NOT_CURVES = ("step", "utterances", "words", "traces")


class TensorBoardWriter:
    """Writes events into a folder, from the first call on."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._events: tf.summary.SummaryWriter | None = None
        self._staged: tempfile.TemporaryDirectory[str] | None = None

    def scalars(self, row: Mapping[str, Any]) -> None:
        """The numbers of a row of metrics.jsonl."""
        group = row["split"] if row.get("set", "eval") == "eval" else f"{row['split']}/{row['set']}"
        with self._writing(row["step"]):
            for name, value in row.items():
                if name not in _NOT_CURVES and isinstance(value, int | float):
                    tf.summary.scalar(f"{group}/{name}", value)

    def config(self, step: int, text: str, values: Mapping[str, Any]) -> None:
        """The config to read, and its values as hyperparameters, by which runs can be compared."""
        with self._writing(step):
            tf.summary.text("config", textwrap.indent(text, "    "))
            plain = {key: x if isinstance(x, str | int | float) else repr(x) for key, x in values.items()}
            hparams.hparams(plain, trial_id=self._folder)

    def transcripts(self, step: int, name: str, results: Sequence[Scored]) -> None:
        rows = [("utterance", "reference", "transcript"), ("---",) * 3]
        rows += [(_literal(r.id), _literal(r.reference), _literal(r.hypothesis)) for r in results]
        with self._writing(step):
            tf.summary.text(f"transcripts/{name}", "\n".join(f"| {' | '.join(row)} |" for row in rows))

    def alignment(self, step: int, lattice: Lattice, with_audio: bool) -> None:
        """The features over the lattice, in which time runs to the right and the tokens upwards."""
        name, tokens = lattice.utterance.id, _literal(" ".join(lattice.tokens))
        low, high = np.percentile(lattice.features, [1, 99])
        features = _enlarged((lattice.features - low) / max(high - low, 1e-6), _PICTURE_SIZE[0] // 2)
        picture = np.concatenate([features, _enlarged(1 - lattice.occupancy, _PICTURE_SIZE[0])])
        with self._writing(step):
            tf.summary.image(f"alignment/{name}", np.clip(picture, 0, 1)[None, :, :, None], description=tokens)
            if with_audio:
                tf.summary.audio(
                    f"audio/{name}", lattice.samples[None, :, None], lattice.sample_rate, description=tokens
                )

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        if files.is_remote(self._folder) and not self._staged:
            self._staged = tempfile.TemporaryDirectory(prefix="rnnt-")
        local = self._staged.name if self._staged else self._folder
        with as_os_error(self._folder), tf.device("CPU"):
            self._events = self._events or tf.summary.create_file_writer(local)
            with self._events.as_default(step):
                yield
            self._events.flush()
            if self._staged:
                files.upload(local, self._folder)
                if sum(entry.stat().st_size for entry in os.scandir(local)) > _REMOTE_FILE_BYTES:
                    self._events.close()
                    self._staged.cleanup()
                    self._events = self._staged = None


def _enlarged(values: np.ndarray, height: int) -> np.ndarray:
    """[time, rows] as pixels, the first row at the bottom."""
    sizes = np.maximum(values.shape[1], height), _PICTURE_SIZE[1]
    rows, times = (np.arange(size) * count // size for size, count in zip(sizes, values.shape[::-1], strict=True))
    return values.T[rows[::-1]][:, times]


def _literal(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[^\w\s]|_", lambda match: f"&#{ord(match[0])};", text)


class MetricsLog:
    """Writes each row to a folder's metrics.jsonl, and its numbers to TensorBoard."""

    def __init__(self, folder: str) -> None:
        self._folder, self.board = folder, TensorBoardWriter(folder)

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


_MAX_SECONDS = 20  # A longer one would make a poor picture.


class Examples:
    def __init__(self, board: TensorBoardWriter, inspector: Inspector, count: int) -> None:
        self._board, self._inspector, self._count = board, inspector, count
        self._with_audio: set[str] = set()

    def show(self, step: int, name: str, corpus: Corpus, results: Sequence[Scored]) -> None:
        """`results` are those of `corpus`, less any that were skipped."""
        if not self._count:
            return
        scored = {result.id: result for result in results}
        rows = [row for row, key in enumerate(corpus.ids()) if key in scored and corpus.durations[row] <= _MAX_SECONDS]
        places = np.linspace(0, len(rows), min(self._count, len(rows)), endpoint=False).astype(int)
        utterances = [corpus[rows[place]] for place in places]
        if utterances:
            self._board.transcripts(step, name, [scored[utterance.id] for utterance in utterances])
        for utterance in utterances:
            self._board.alignment(
                step, self._inspector.lattice(utterance), with_audio=utterance.id not in self._with_audio
            )
            self._with_audio.add(utterance.id)
