"""The compiled steps, the loop around them, and its hooks."""

# ruff: noqa: E402
from rnnt.system import process

process.check_platform()  # Before an import fails for a reason that says less.

from rnnt.runners.eval_runner import EvalRunner, Lattice
from rnnt.runners.gradients import LossScale
from rnnt.runners.hooks.base import Hook
from rnnt.runners.hooks.stopping import EarlyStopping
from rnnt.runners.runner import Runner
from rnnt.runners.strategy import make_strategy
from rnnt.runners.train_runner import MicroBatchResult, TrainRunner, Update

__all__ = [
    "EarlyStopping",
    "EvalRunner",
    "Hook",
    "Lattice",
    "LossScale",
    "MicroBatchResult",
    "Runner",
    "TrainRunner",
    "Update",
    "make_strategy",
]
