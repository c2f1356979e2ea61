"""Fine-tuning: loading another model's weights, freezing submodules, and LoRA."""

from rnnt.fine_tuning.settings import FineTuning

__all__ = ["FineTuning"]
