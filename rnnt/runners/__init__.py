"""The compiled steps, the loop around them, and its hooks."""

# ruff: noqa: E402
from rnnt.system import process

process.check_platform()  # Before an import fails for a reason that says less.

from rnnt.inference.alignment import Lattice
from rnnt.runners.eval_runner import EvalRunner
from rnnt.runners.gradients import LossScale
from rnnt.runners.hooks.base import Hook
from rnnt.runners.hooks.checkpoint import Checkpointing, Validation
from rnnt.runners.hooks.final_report import FinalReport
from rnnt.runners.hooks.logs import Profiler, RateJumpWarning, TrainingLog
from rnnt.runners.hooks.stopping import Deadline, DivergenceCheck, EarlyStopping
from rnnt.runners.runner import Runner, default_hooks
from rnnt.runners.strategy import make_strategy
from rnnt.runners.train_runner import MicroBatchResult, TrainRunner, Update

__all__ = [
    "Checkpointing",
    "Deadline",
    "DivergenceCheck",
    "EarlyStopping",
    "EvalRunner",
    "FinalReport",
    "Hook",
    "Lattice",
    "LossScale",
    "MicroBatchResult",
    "Profiler",
    "RateJumpWarning",
    "Runner",
    "TrainRunner",
    "TrainingLog",
    "Update",
    "Validation",
    "default_hooks",
    "make_strategy",
]
