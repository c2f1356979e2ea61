"""Which utterances are decoded together, in evaluation and in transcription alike."""

import numpy as np

from rnnt.data.plan import BatchPlan, cut

# One more batch costs about as much as a few seconds of audio, and more on a device that takes larger batches.
_PADDING_SECONDS, _PADDING_SHARE = 2.0, 1 / 32


def batches_by_length(
    seconds: np.ndarray, batch_seconds: float, characters: np.ndarray | None = None, static_shapes: bool = False
) -> list[np.ndarray]:
    """Groups utterances of similar length, the longest first, so that a lack of memory shows at once.

    A batch ends when it is full, or when its padding would cost more than another batch does.

    Args:
        seconds: [N] the length of each utterance.
        batch_seconds: The most audio in a batch, with its padding. A longer utterance gets a batch to itself.
        characters: [N] the length of each transcript, if a loss is computed too. Long ones make batches smaller.
        static_shapes: Whether every batch will be padded to a full one, so that none should end early.

    Returns:
        The indices of each batch's utterances.
    """
    characters = np.zeros(len(seconds)) if characters is None else characters
    most_padding = np.inf if static_shapes else max(_PADDING_SECONDS, _PADDING_SHARE * batch_seconds)
    order, batches = np.argsort(-seconds, kind="stable"), []
    for group in cut(seconds[order], characters[order], batch_seconds, BatchPlan.max_characters):
        rest = order[group]
        while len(rest):
            count = np.searchsorted(np.cumsum(seconds[rest[0]] - seconds[rest]), most_padding, "right")
            batches.append(rest[:count])
            rest = rest[count:]
    return batches
