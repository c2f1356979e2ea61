"""The interface of a front end, with the normalisation that all of them share."""

from typing import Literal

import numpy as np
import tensorflow as tf

from rnnt.config.validation import checked
from rnnt.errors import UserError
from rnnt.module import Module
from rnnt.structs import Padded, State

Normalization = Literal["global", "utterance"]

_MIN_VARIANCE = 1e-2  # Bands that a corpus leaves empty would otherwise be blown up.
_DEVIATION_EPSILON = 1e-5


@checked
class Frontend(Module):
    """Turns samples into normalised features, always in float32.

    A subclass implements `extract`; to stream, also `initial_state` and `extract_chunk`.
    `rnnt.testing.check_frontend` checks it against this contract.

    Args:
        name: The layer's name.
        sample_rate: Of the audio that it takes, in Hz.
        width: The number of features in a frame.
        hop: The samples from one frame to the next.
        normalization: "global" applies the training corpus's mean and variance, which are stored with the weights.
            "utterance" subtracts each utterance's own mean first; it evens out microphones, but cannot stream.
        utterance_variance: With "utterance", also divides by each utterance's own standard deviation.

    Attributes:
        lookahead: The samples past the end of a chunk that its last frame needs.
        delay: The samples by which the frames lag the audio. A stream must run for that long after its last sample.

    Raises:
        UserError: If `utterance_variance` is set, but `normalization` is not "utterance".
    """

    lookahead = 0
    delay = 0

    def __init__(
        self,
        name: str,
        sample_rate: int,
        width: int,
        hop: int,
        normalization: Normalization = "global",
        utterance_variance: bool = False,
    ) -> None:
        super().__init__(name)
        kind = type(self).__name__
        if utterance_variance and normalization != "utterance":
            raise UserError(f"{kind}.utterance_variance needs {kind}.normalization = 'utterance'.")
        self.sample_rate = sample_rate
        self.width = width
        self.hop = hop
        self.normalization = normalization
        self.utterance_variance = utterance_variance
        self.mean = self.parameter("mean", [width], "zeros", trainable=False)
        self.variance = self.parameter("variance", [width], "ones", trainable=False)

    def extract(self, audio: Padded) -> Padded:
        """Computes the features of whole utterances, before any normalisation.

        Args:
            audio: [B, S] float32 samples. The padding may hold anything.

        Returns:
            [B, T, width] features: one frame for each `hop` of S + `delay` samples, rounded up or down.
        """
        raise NotImplementedError

    def initial_state(self, batch_size: tf.Tensor | int) -> State:
        """Returns the state at the start of a stream: a nest of [B, ...] tensors whose shapes never change."""
        raise NotImplementedError

    def extract_chunk(self, audio: Padded, state: State) -> tuple[Padded, State]:
        """Computes the next frames of a stream, equal to those of `extract`.

        Args:
            audio: [B, T * hop + lookahead] samples, which start with the lookahead of the chunk before. A row that is
                shorter has come to its end.
            state: From `initial_state`, or from the chunk before.

        Returns:
            [B, T, width] features before any normalisation, and the state after them.
        """
        raise NotImplementedError

    def call(self, audio: Padded) -> Padded:
        """Turns [B, S] samples into [B, T, width] normalised features."""
        return self._standardized(self.unscaled(audio))

    def step(self, audio: Padded, state: State) -> tuple[Padded, State]:
        """Returns what `extract_chunk` does, normalised."""
        features, state = self.extract_chunk(audio, state)
        return self._standardized(features), state

    def unscaled(self, audio: Padded) -> Padded:
        """Turns [B, S] samples into [B, T, width] features, before the corpus's mean and variance are applied."""
        return self._per_utterance(self.extract(audio))

    def normalize(self, features: Padded) -> Padded:
        """Does to [B, T, width] features from elsewhere what `call` does to those of `extract`."""
        return self._standardized(self._per_utterance(features))

    def set_statistics(self, mean: np.ndarray, variance: np.ndarray) -> None:
        """Stores the [width] mean and variance of `unscaled` over the training corpus."""
        self.mean.assign(mean)
        self.variance.assign(np.maximum(variance, _MIN_VARIANCE))

    def check_streams(self) -> None:
        """Raises a `UserError` that says why, unless this front end can stream."""
        kind = type(self).__name__
        if self.normalization != "global":
            raise UserError(
                "This model cannot stream or work in chunks: it subtracts the mean of the whole utterance. "
                f"Train one with {kind}.normalization = 'global'."
            )
        if type(self).initial_state is Frontend.initial_state:
            raise UserError(
                f"This model cannot stream or work in chunks: its {kind} has no initial_state and extract_chunk."
            )

    def _per_utterance(self, features: Padded) -> Padded:
        if self.normalization == "global":
            return features
        if not self.utterance_variance:
            return _centered(features)
        # Exact for a constant band, as in digital silence, where the division would amplify the mean's rounding.
        centered = _centered(Padded(features.values - features.values[:, :1], features.lengths))
        variance = _mean_over_frames(tf.square(centered.zeroed()), features.lengths - 1)
        return Padded(centered.values / (tf.sqrt(variance) + _DEVIATION_EPSILON), features.lengths)

    def _standardized(self, features: Padded) -> Padded:
        return Padded((features.values - self.mean) * tf.math.rsqrt(self.variance), features.lengths)


def _centered(features: Padded) -> Padded:
    return Padded(features.values - _mean_over_frames(features.zeroed(), features.lengths), features.lengths)


def _mean_over_frames(values: tf.Tensor, divisors: tf.Tensor) -> tf.Tensor:
    """[B, T, D] to [B, 1, D]: the sum divided by the [B] `divisors`, or by 1 where they are less."""
    return tf.reduce_sum(values, 1, keepdims=True) / tf.cast(tf.maximum(divisors, 1), tf.float32)[:, None, None]
