"""From samples to the encoder's input."""

from rnnt.features.base import Frontend
from rnnt.features.log_mel import LogMel
from rnnt.features.spec_augment import SpecAugment

__all__ = ["Frontend", "LogMel", "SpecAugment"]
