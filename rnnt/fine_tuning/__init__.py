"""Starting a run from another model's weights, and freezing parts of a model."""

from rnnt.fine_tuning.settings import FineTuning

__all__ = ["FineTuning"]
