"""Decodes an utterance that is too long to take whole, in the segments that `rnnt transcribe` would cut it into."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rnnt.data.loader import pad
from rnnt.data.shapes import rounded
from rnnt.decoding.batching import batches_by_length
from rnnt.decoding.recording import Recording
from rnnt.runners.eval_runner import Decoded
from rnnt.structs import Batch
from rnnt.system import parallel

_POOLED_BATCHES = 8  # So much audio is held, and sorted by length, at a time.


class SegmentDecoder:
    """Batches a recording's segments for an `EvalRunner`. Its memory does not grow with the recording.

    Args:
        step: `EvalRunner.step`.
        sample_rate: The model's.
        segment_seconds: No segment is longer.
        batch_seconds: The most padded audio for one replica.
        replicas: Of this host.
        static_shapes: Whether to pad every batch to the same shape.
    """

    def __init__(
        self,
        step: Callable[[Sequence[Batch]], list[list[Decoded]]],
        sample_rate: int,
        segment_seconds: float,
        batch_seconds: float,
        replicas: int,
        static_shapes: bool,
    ) -> None:
        self._step, self._sample_rate, self._replicas = step, sample_rate, replicas
        self._budget, self._rows = batch_seconds * replicas, max(int(batch_seconds // segment_seconds), 1)
        self._static_samples = math.ceil(segment_seconds * sample_rate) if static_shapes else None

    def decode(self, recording: Recording) -> Iterator[Decoded]:
        """Yields the result of each segment in order. Its loss is of no labels, and means nothing."""
        for pool in parallel.blocks(recording.clips(), _POOLED_BATCHES * self._rows * self._replicas):
            decoded: dict[int, Decoded] = {}
            for rows in self._plan(np.array([len(clip.samples) for clip in pool]) / self._sample_rate):
                parts = np.array_split(rows, self._replicas)
                results = self._step([self._batch([pool[row].samples for row in part]) for part in parts])
                for part, found in zip(parts, results, strict=True):
                    decoded.update(zip(part.tolist(), found, strict=False))
            yield from (decoded[row] for row in range(len(pool)))

    def _plan(self, seconds: np.ndarray) -> list[np.ndarray]:
        if self._static_samples:
            return np.array_split(np.arange(len(seconds)), math.ceil(len(seconds) / self._rows / self._replicas))
        return batches_by_length(seconds, self._budget)

    def _batch(self, clips: list[np.ndarray]) -> Batch:
        """It has at least one row, which may be filler."""
        rows = self._rows if self._static_samples else max(len(clips), 1)
        samples = self._static_samples or rounded(max(map(len, clips), default=1))
        audio = pad([*clips, *[[]] * (rows - len(clips))], np.float32, samples)
        weights = (np.arange(rows) < len(clips)).astype(np.float32)
        return Batch(audio, pad([[]] * rows, np.int32), weights, np.zeros(rows, np.int32))
