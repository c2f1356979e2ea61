"""Reads the run that a new run is fine-tuned from, and reports what it took."""

import logging
from typing import Any

from rnnt.config.bindings import Config, differences
from rnnt.data.tokenizers import Tokenizer
from rnnt.errors import UserError
from rnnt.fine_tuning import FineTuning
from rnnt.module import Module
from rnnt.pretrained.opening import open_model

_log = logging.getLogger(__name__)


class WarmStart:
    """The source that a config's `FineTuning.source` names: a run folder or a pretrained model."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._folder = open_model(str(config.value("FineTuning.source")))
        self._source = self._folder.config()

    def load_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Gives `tokenizer` the source's vocabulary. Raises a `UserError` if the config asks for another."""
        if self._folder.record().get("encoder_only"):
            raise UserError(
                f"{self._folder.name} is a CTC model, so only its encoder can be fine-tuned here. "
                "Pass --gin.FineTuning.new_vocabulary=True."
            )
        if changes := self._changes("ModelRecipe.tokenizer"):
            raise UserError(
                "\n  ".join(
                    [f"Fine-tuning keeps the tokenizer of {self._folder.name}, yet it is set otherwise:", *changes]
                )
                + "\nUndo the change, or pass --gin.FineTuning.new_vocabulary=True."
            )
        tokenizer.load(self._folder.tokenizer)

    def load_weights(self, settings: FineTuning, objective: Module) -> dict[str, Any]:
        """Loads the chosen parts into `objective`, and returns the report that the new run's folder keeps."""
        arrays, checkpoint = self._folder.weights(settings.checkpoint)
        transfer = settings.load(objective, arrays)
        _log.info("\n  ".join([f"Fine-tuning from {checkpoint} of {self._folder.name}.", *transfer.describe()]))
        for change in self._changes("ModelRecipe.model"):
            _log.warning("The model differs from the source's: %s", change)
        return {"source": self._folder.name, "checkpoint": checkpoint, **transfer._asdict()}

    def _changes(self, root: str) -> list[str]:
        return differences(self._source.settings([root]), self._config.settings([root]))
