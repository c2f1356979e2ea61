"""The work of `rnnt` that is counted: an update, and a batch of search."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import tensorflow as tf

from rnnt import Recognizer, Runner
from rnnt.runners import build
from tools.gpu_counts.counting import GPU, Counts, count, simulated_gpu


def count_update(gin_files: Sequence[str], overrides: Sequence[str], model_dir: str, train_data: Any) -> Counts:
    """Counts the second update of a new run on one GPU. Both have the first one's batch, and nothing is written."""
    strategy = tf.distribute.OneDeviceStrategy(GPU)
    with simulated_gpu(), mock.patch.object(build, "make_strategy", return_value=strategy):
        runner = Runner.from_gin(gin_files, ["EVAL_DATA=None", *overrides], model_dir, train_data=train_data)
        batch = tf.nest.map_structure(lambda tensor: tensor.numpy(), runner.next_batch())
        return count(lambda: runner.trainer.update([batch]))


def count_search(model_dir: str, clips: Sequence[Any], sample_rate: int | None = None, **options: Any) -> Counts:
    """Counts the transcription of some clips, front end and encoder included. `options` go to `Recognizer.load`."""
    with simulated_gpu():
        recognizer = Recognizer.load(model_dir, **options)
        return count(lambda: list(recognizer.transcribe_many(clips, sample_rate)))
