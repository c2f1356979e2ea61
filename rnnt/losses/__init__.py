"""Transducer losses, and the two differentiable pieces that a new one is made of."""

from rnnt.losses.base import Loss
from rnnt.losses.ctc import CtcLoss
from rnnt.losses.exact import ExactLoss, rnnt_loss
from rnnt.losses.fused import joint_scores
from rnnt.losses.lattice import LatticeScores, lattice_scores
from rnnt.losses.objective import TransducerObjective
from rnnt.losses.pruned import PrunedLoss
from rnnt.losses.regularizers import DelayPenalty, FastEmit, StepPenalty

__all__ = [
    "CtcLoss",
    "DelayPenalty",
    "ExactLoss",
    "FastEmit",
    "LatticeScores",
    "Loss",
    "PrunedLoss",
    "StepPenalty",
    "TransducerObjective",
    "joint_scores",
    "lattice_scores",
    "rnnt_loss",
]
