"""Reads the run that a new run is fine-tuned from, and reports what it took."""

import logging
from typing import Any

from rnnt.config.bindings import Config, differences
from rnnt.data.tokenizers import Tokenizer
from rnnt.errors import UserError
from rnnt.fine_tuning import FineTuning
from rnnt.module import Module
from rnnt.runs.folder import RunFolder

_log = logging.getLogger(__name__)


class WarmStart:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._folder = RunFolder(str(config.value("FineTuning.source")))
        self._source = self._folder.config()

    def load_tokenizer(self, tokenizer: Tokenizer) -> None:
        if changes := self._changes("ModelRecipe.tokenizer"):
            raise UserError(
                "\n  ".join(
                    [f"Fine-tuning keeps the tokenizer of {self._folder.path}, yet it is set otherwise:", *changes]
                )
                + "\nUndo the change, or pass --gin.FineTuning.new_vocabulary=True."
            )
        tokenizer.load(self._folder.tokenizer)

    def load_weights(self, settings: FineTuning, objective: Module) -> dict[str, Any]:
        """Returns the report that the new run's folder keeps."""
        arrays, checkpoint = self._folder.checkpoints.weights(settings.checkpoint)
        transfer = settings.load(objective, arrays)
        _log.info("\n  ".join([f"Fine-tuning from {checkpoint} of {self._folder.path}.", *transfer.describe()]))
        for change in self._changes("ModelRecipe.model"):
            _log.warning("The model differs from the source's: %s", change)
        return {"source": self._folder.path, "checkpoint": checkpoint, **transfer._asdict()}

    def _changes(self, root: str) -> list[str]:
        return differences(self._source.settings([root]), self._config.settings([root]))
