"""What a recognizer needs of a model, be that a checkpoint or an export."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rnnt.data.tokenizers import Tokenizer
from rnnt.decoding.call_hotwords import CallHotwords
from rnnt.decoding.decoder import ChunkResults, Hypothesis, unbatch
from rnnt.decoding.fusion.hotwords import HotwordTables


class ChunkLabels(NamedTuple):
    """`ChunkResults` on the host. Greedy search has no tentative hypotheses."""

    final: Hypothesis
    tentative: Sequence[Hypothesis] = ()

    @classmethod
    def of(cls, results: ChunkResults) -> "ChunkLabels":
        return cls(unbatch(results.final)[0][0], [each for part in results.tentative for each in unbatch(part)[0]])


class Chunker(NamedTuple):
    """A model that takes audio a window at a time.

    Attributes:
        window: Samples in a window.
        advance: Samples between the starts of two windows.
        step: From a [window] array, the number of its real samples and a state, to the window's labels and the next
            state. The labels' frames count from the window's start.
        delay: The samples after the end of the audio within which windows, then empty, still give frames.
    """

    window: int
    advance: int
    initial_state: Any
    step: Callable[[np.ndarray, int, Any], tuple[ChunkLabels, Any]]
    delay: int = 0


class Engine(Protocol):
    """A compiled `Decoder`, from samples to tokens.

    Attributes:
        frame_seconds: The time between two encoder frames.
        batch_seconds: The most padded audio in one call of `decode`.
        decodes_as_stream: Whether `decode` finds the same as `chunker`, which needs no cuts in a long recording.
        nbest: How many hypotheses the user asked for, if any.
        hotwords: Makes the tables that `decode` and `chunker` take. Without any, they use its default.
    """

    tokenizer: Tokenizer
    sample_rate: int
    frame_seconds: float
    batch_seconds: float
    decodes_as_stream: bool
    nbest: int | None
    hotwords: CallHotwords

    def segment_seconds(self) -> float:
        """Returns the length of the longest clip that suits the model."""

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        """Decodes [samples] float32 clips as one batch. Returns the hypotheses of each, best first."""

    def chunker(self, hotwords: HotwordTables | None = None) -> Chunker:
        """Returns the model's streaming form, or raises a `UserError` that says why it has none."""
