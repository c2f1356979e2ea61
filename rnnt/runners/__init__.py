"""The compiled steps, the loop around them, and its hooks."""

# ruff: noqa: E402
from rnnt.system import environment

environment.check_platform()  # Before an import fails for a reason that says less.

from rnnt.runners.distribute.devices import make_strategy
from rnnt.runners.early_stopping import EarlyStopping
from rnnt.runners.eval_runner import EvalRunner
from rnnt.runners.evaluation.inspection import Lattice
from rnnt.runners.hooks import Hook
from rnnt.runners.loss_scale import LossScale
from rnnt.runners.runner import Runner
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
