"""RNN-Transducer speech recognition in pure TensorFlow. Importing this package has no side effect."""

import importlib
from typing import TYPE_CHECKING, Any

from rnnt.system import process

if TYPE_CHECKING:
    from rnnt.inference.recognizer import Recognizer
    from rnnt.pretrained.open import load_model
    from rnnt.runners.runner import Runner

__version__ = "0.2.0"
__all__ = ["Recognizer", "Runner", "__version__", "load_model"]

_HOMES = {
    "Recognizer": "rnnt.inference.recognizer",
    "Runner": "rnnt.runners.runner",
    "load_model": "rnnt.pretrained.open",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rnnt' has no attribute {name!r}")
    process.set_defaults()
    return getattr(importlib.import_module(_HOMES[name]), name)
