"""Says which batch did not fit."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from rnnt.errors import OutOfMemory
from rnnt.structs import Batch


def describe_batch(batch: Batch, sample_rate: int) -> str:
    rows, samples = batch.audio.values.shape
    return f"{rows} utterance{'s' * (rows > 1)} x {samples / sample_rate:.1f} s x {batch.labels.values.shape[1]} labels"


@contextlib.contextmanager
def naming_the_batch(batches: Sequence[Batch], sample_rate: int, fix: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        largest = max(batches, key=lambda batch: batch.audio.values.size)
        raise OutOfMemory(f"Out of memory on a batch of {describe_batch(largest, sample_rate)}. {fix}") from error
