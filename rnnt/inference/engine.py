"""What a recognizer needs of a model, be that a checkpoint or an export."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rnnt.data.tokenizers import Tokenizer
from rnnt.decoding.call_hotwords import CallHotwords
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.fusion.hotwords import HotwordTables
from rnnt.inference.streaming.chunker import Chunker


class Engine(Protocol):
    """A compiled `Decoder`, from samples to tokens.

    Attributes:
        frame_seconds: The time between two encoder frames.
        batch_seconds: The most padded audio in one call of `decode`.
        decodes_as_stream: Whether `decode` finds the same as `chunker`, which needs no cuts in a long recording.
        slides: Whether a sliding window was asked for, so that short recordings too must go through `chunker`.
        nbest: How many hypotheses the user asked for, if any.
        hotwords: Makes the tables that `decode` and a stream take. Without any, they use its default.
    """

    tokenizer: Tokenizer
    sample_rate: int
    frame_seconds: float
    batch_seconds: float
    decodes_as_stream: bool
    slides: bool
    nbest: int | None
    hotwords: CallHotwords

    def segment_seconds(self) -> float:
        """Returns the length of the longest clip that suits the model."""

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        """Decodes [samples] float32 clips as one batch. Returns the hypotheses of each, best first."""

    def chunker(self) -> Chunker:
        """Returns the model's streaming form, or raises a `UserError` that says why it has none."""
