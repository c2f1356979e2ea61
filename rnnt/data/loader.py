"""From planned draws to padded batches, decoded ahead of time on a pool of threads."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import soxr

from rnnt.data.audio import read_utterance
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.plan import Draws
from rnnt.data.shapes import Shape
from rnnt.errors import UserError
from rnnt.structs import Batch, Padded

_log = logging.getLogger(__name__)

Augmentation = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
Reader = Callable[[Utterance, int], np.ndarray]
Job = TypeVar("Job")
Result = TypeVar("Result")

_CACHE_BYTES = 500e6
_SLACK_SECONDS = 0.25  # A file may run a little longer than its row says.


@dataclasses.dataclass
class Loader:
    """Reads, augments, tokenizes and pads. Safe to call from several threads.

    Attributes:
        encode: From a transcript as given to token ids.
        shapes: If any, each batch is padded to one of them.
        skip_bad: Audio that turns out to be unreadable becomes a filler row, with a warning, rather than an error.
        read: From an utterance and the sample rate to its samples.
        skipped: The indices of the unreadable utterances.
        extras: For each extra column, [N] values for the N utterances of `corpus`. They go into `Batch.extras`.
    """

    corpus: Corpus
    encode: Callable[[str], list[int]]
    sample_rate: int
    augmentations: Sequence[Augmentation] = ()
    shapes: Sequence[Shape] = ()
    skip_bad: bool = False
    read: Reader = read_utterance
    skipped: set[int] = dataclasses.field(default_factory=set)
    extras: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def label_counts(self) -> np.ndarray:
        return np.array([len(self.encode(text)) for text in self.corpus.texts()])

    def seconds(self, draws: Draws) -> np.ndarray:
        return self.corpus.durations[draws.indices] / draws.speeds

    def batches(self, draws: Draws, parts: int = 1, share: slice = slice(None)) -> list[Batch]:
        """Divides `draws` into `parts` batches of numpy arrays, and reads only those in `share`."""
        longest = self.seconds(draws).max(initial=0.0)
        shape = next((shape for shape in self.shapes if longest <= shape.seconds), None)
        return [self._batch(part, shape) for part in draws.split(parts)[share]]

    def _batch(self, draws: Draws, shape: Shape | None) -> Batch:
        """It has at least one row, which may be filler: TensorFlow's kernels crash on none."""
        rows, samples, labels = max(len(draws.indices), 1), 1, 1
        if shape:
            rows, samples, labels = (
                shape.rows,
                math.ceil((shape.seconds + _SLACK_SECONDS) * self.sample_rate),
                shape.labels,
            )
        examples = [self._example(*draw) for draw in zip(*(field.tolist() for field in draws), strict=True)]
        examples += [None] * (rows - len(examples))
        real = np.array([example is not None for example in examples])
        filler = (0, len(examples) - len(draws.indices))
        extras = {name: np.pad(column[draws.indices], filler) for name, column in self.extras.items()}
        for values in extras.values():
            values[~real] = 0
        return Batch(
            audio=pad([example[0] if example else [] for example in examples], np.float32, samples),
            labels=pad([example[1] if example else [] for example in examples], np.int32, labels),
            weights=real.astype(np.float32),
            keys=np.pad(draws.keys, filler),
        ).with_extras(extras)

    def _example(self, index: int, speed: float, key: int) -> tuple[np.ndarray, list[int]] | None:
        utterance = self.corpus[index]
        try:
            samples = self.read(utterance, self.sample_rate)
        except UserError as error:
            if not self.skip_bad:
                raise
            if index not in self.skipped:
                self.skipped.add(index)
                _log.warning("Skipping bad audio (%d so far): %s", len(self.skipped), error)
            return None
        if speed != 1:
            samples = soxr.resample(samples, round(self.sample_rate * speed), self.sample_rate)
        for number, augment in enumerate(self.augmentations):
            samples = augment(samples, self.sample_rate, np.random.default_rng([key, number]))
        return samples, self.encode(utterance.text)


def reader_for(corpus: Corpus, sample_rate: int) -> Reader:
    """Returns `read_utterance`, with a cache of decoded files if the corpus is small enough to stay in memory."""
    if 4 * sample_rate * corpus.durations.sum() > _CACHE_BYTES:
        return read_utterance
    cached = functools.cache(read_utterance)

    def read(utterance: Utterance, rate: int) -> np.ndarray:
        return read_utterance(utterance, rate) if utterance.row_audio else cached(utterance, rate).copy()

    return read


def pad(sequences: Sequence[np.ndarray | list], dtype: type, at_least: int = 1) -> Padded:
    lengths = np.array([len(sequence) for sequence in sequences], np.int32)
    values: np.ndarray = np.zeros((len(sequences), max(lengths.max(), at_least)), dtype)
    for row, sequence in zip(values, sequences, strict=True):
        row[: len(sequence)] = sequence
    return Padded(values, lengths)


def prefetch(
    function: Callable[[Job], Result], jobs: Iterable[Job], threads: int | None = None
) -> contextlib.closing[Generator[Result, None, None]]:
    """A context with `map(function, jobs)`, computed a few jobs ahead. Decoding and resampling release the GIL."""
    workers = threads or min(os.cpu_count() or 1, 16)

    def results() -> Generator[Result, None, None]:
        pool = ThreadPoolExecutor(workers, thread_name_prefix="rnnt-data")
        try:
            submitted = (pool.submit(function, job) for job in jobs)
            pending = collections.deque(itertools.islice(submitted, workers + 1))
            while pending:
                pending.extend(itertools.islice(submitted, 1))
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    return contextlib.closing(results())
