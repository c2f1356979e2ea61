"""A trained model as a layer, for use inside another computation."""

import os

from rnnt.models import Transducer
from rnnt.pretrained.opening import open_model


def load_model(model_dir: str | os.PathLike[str], checkpoint: str | int | None = None) -> Transducer:
    """Loads a model with its weights, for instance as the teacher in an objective. To transcribe, use `Recognizer`.

    Args:
        model_dir: A run folder, or a pretrained model's name.
        checkpoint: "best", "last", a step, or "average:N". By default the best if there is one, else the last.

    Returns:
        The `Transducer`, in the precision that it was trained in, with its variables in the current strategy's scope.

    Raises:
        UserError: If there is no such model or checkpoint.
    """
    source = open_model(model_dir)
    with source.config().active():
        _, model = source.build_model()
    source.load_weights(model, checkpoint)
    return model
