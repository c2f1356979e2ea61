"""The compiled steps, and the loop around them."""

from rnnt.runners.distribute.devices import make_strategy
from rnnt.runners.eval_runner import EvalRunner
from rnnt.runners.evaluation.inspection import Lattice
from rnnt.runners.loss_scale import LossScale
from rnnt.runners.runner import Runner
from rnnt.runners.train_runner import TrainRunner, Update

__all__ = ["EvalRunner", "Lattice", "LossScale", "Runner", "TrainRunner", "Update", "make_strategy"]
