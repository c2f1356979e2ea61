"""A pretrained model, read as if it were a run folder."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable
from typing import Any

import huggingface_hub

from rnnt.config.bindings import Config
from rnnt.data.tokenizers import HuggingFaceTokenizer
from rnnt.errors import UserError
from rnnt.pretrained import layout
from rnnt.pretrained.conversion import ConvertedWeights, Rule
from rnnt.pretrained.hub import HubModel
from rnnt.pretrained.parakeet.architecture import CTC, read_architecture
from rnnt.pretrained.parakeet.bindings import config_text
from rnnt.pretrained.parakeet.weights import conversion_rules, unused_tensors
from rnnt.runs.folder import MODEL_PREFIX, ModelFolder

_CLIP_SECONDS = 24.0  # Recordings are then cut at 30 s. In longer pieces these models can drop whole sentences.


class PretrainedFolder(ModelFolder):
    """A model in the layout of `transformers`. Its weights are downloaded only when they are asked for.

    Args:
        source: A local folder, or a model on the Hub.

    Raises:
        UserError: If the model or one of its settings is not supported.
        Failure: As `HubModel.fetch`.
    """

    def __init__(self, source: str | HubModel) -> None:
        self.name = str(source)
        self._hub: HubModel | None = None
        if isinstance(source, HubModel):
            self.path = source.fetch("*.json", layout.has_settings)
            self._hub = HubModel(source.repository, os.path.basename(self.path))  # A branch may move meanwhile.
        else:
            self.path = source
        self.tokenizer = self.path
        self._architecture = read_architecture(self.path, self.name)
        self._config_text = config_text(self._architecture, self._pieces())

    def record(self) -> dict[str, Any]:
        source = {"name": self.name, "revision": self._hub and self._hub.revision}
        encoder_only = {"encoder_only": True} if self._architecture.kind == CTC else {}
        return {"clip_seconds": _CLIP_SECONDS, "source": source, **encoder_only}

    def licence(self) -> str | None:
        """Returns the licence on the model's card: the Hub's, or a local README.md. Raises as `HubModel.fetch` does."""
        if self._hub:
            return self._hub.licence()
        card = self.file("README.md")
        metadata = (huggingface_hub.metadata_load(card) if os.path.isfile(card) else None) or {}
        return metadata.get("license_name") or metadata.get("license")

    def training_config(self, overrides: Iterable[str] = ()) -> Config:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "pretrained.gin")
            with open(path, "w", encoding="utf-8") as file:
                file.write(self._config_text)
            return Config([path], overrides)

    def weights(self, checkpoint: str | int | None = None) -> tuple[ConvertedWeights, str]:
        if checkpoint not in (None, "best", "last"):
            raise UserError(f"{self.name} is a pretrained model, with one set of weights. Leave out --checkpoint.")
        tensors, unused = layout.Tensors(self._weights_folder()), unused_tensors(self._architecture)
        weights = ConvertedWeights(self.name, tensors, self.rules(), unused)
        return weights, f"revision {str(self._hub.revision)[:8]}" if self._hub else "the pretrained weights"

    def rules(self, vocabulary: int | None = None) -> dict[str, Rule]:
        """Returns how each of our weights follows from its tensors, or would with a vocabulary of that size."""
        architecture = self._architecture
        if vocabulary is not None:
            architecture = dataclasses.replace(architecture, model={**architecture.model, "vocab_size": vocabulary})
        return {MODEL_PREFIX + name: rule for name, rule in conversion_rules(architecture).items()}

    @property
    def durations(self) -> int:
        """How many its joiner chooses among; 0 unless it is a TDT model."""
        return len(self._architecture.model.get("durations", ()))

    def pin(self, checkpoint: str | int | None = None) -> dict[str, Any]:
        name = str(self._hub) if self._hub else os.path.abspath(self.path)
        return {"name": name, "checkpoint": None, "digest": layout.weights_digest(self._weights_folder())}

    def _weights_folder(self) -> str:
        return self._hub.fetch("*.safetensors", layout.has_weights) if self._hub else self.path

    def _pieces(self) -> list[str]:
        if self._architecture.kind == CTC:
            return []
        tokenizer, expected = HuggingFaceTokenizer(), self._architecture.model["vocab_size"]
        tokenizer.load(self.tokenizer)
        if tokenizer.size != expected:
            raise UserError(
                f"The tokenizer of {self.name} has {tokenizer.size} tokens with the blank, but its vocab_size is "
                f"{expected}. Take both from the same model and revision."
            )
        return tokenizer.pieces
