"""The CPU's results come from a process of their own, in which no op can reach an accelerator or another host."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from rnnt.checking.results import Reference
from rnnt.system import environment


def cpu_reference(overrides: Sequence[str]) -> Reference:
    """Returns what `measure_reference` gives there, and raises what it raises."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, overrides).result()


def _measure(overrides: Sequence[str]) -> Reference:
    os.environ.pop("TF_CONFIG", None)
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", TPU_LOAD_LIBRARY="0")  # TensorFlow reads them as it is imported.
    environment.set_defaults()
    with environment.collecting_garbage_rarely():
        from rnnt.checking.measuring import measure_reference

        return measure_reference(overrides)
