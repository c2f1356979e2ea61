"""From channels to mono, with an ear for what would silently ruin it: channels that cancel, and a wrong scale."""

import numpy as np

from rnnt.data.problems import BadRow, Warn

_LOUDEST = 32.0  # Lossy codecs and gain overshoot full scale a little. 30 dB is another scale.
_CANCELLED = 0.2  # The sum's energy as a share of the channels': 1 if they are unrelated, and more if they agree.
_FEWEST_FRAMES = 256  # Fewer can cancel by chance.


class Mixer:
    """Mixes the blocks of one recording down. Where the channels cancel each other, it takes one of them instead.

    Args:
        name: What messages call the recording.
        warn: Is told of cancelling channels, and of samples far beyond full scale.
        channel: The one to pick, from 0, rather than mix.
    """

    def __init__(self, name: str, warn: Warn, channel: int | None = None) -> None:
        self._name, self._warn, self._channel = name, warn, channel
        self._totals = np.zeros((1, 0))

    def mix(self, block: np.ndarray) -> np.ndarray:
        """[frames, channels] to [frames], judged by the whole block. Raises `BadRow` if a sample is not finite."""
        block = self._checked(block)
        if block.shape[1] == 1:
            return np.ascontiguousarray(block[:, 0])
        mean = block.mean(axis=1)
        energies = np.einsum("fc,fc->c", block, block)
        of_sum = np.einsum("f,f->", mean, mean) * block.shape[1] ** 2
        if len(block) < _FEWEST_FRAMES or not of_sum < _CANCELLED * energies.sum():
            return mean
        self._warn_of_cancelling()
        return np.ascontiguousarray(block[:, _first_loud(energies)])

    def mix_live(self, block: np.ndarray) -> np.ndarray:
        """As `mix`, but each frame is judged by all frames up to it, so that it never matters where blocks end."""
        block = self._checked(block)
        frames, channels = block.shape
        if channels == 1:
            return np.ascontiguousarray(block[:, 0])
        if self._totals.shape[1] != channels + 2:
            self._totals = np.zeros((1, channels + 2))
        terms = np.column_stack([block.any(axis=1), np.square(block.sum(axis=1)), np.square(block)])
        totals = np.cumsum(np.concatenate([self._totals, terms]), axis=0)
        self._totals, counts, of_sum, energies = totals[-1:], totals[1:, 0], totals[1:, 1], totals[1:, 2:]
        cancels = (counts >= _FEWEST_FRAMES) & (of_sum < _CANCELLED * energies.sum(axis=1))
        if cancels.any():
            self._warn_of_cancelling()
        return np.where(cancels, block[np.arange(frames), _first_loud(energies)], block.mean(axis=1))

    def _checked(self, block: np.ndarray) -> np.ndarray:
        name, channel, channels = self._name, self._channel, block.shape[1]
        if channel is not None:
            if channel >= channels:
                raise BadRow("wrong channel", f"{name} has no channel {channel}: it has {channels}, counted from 0.")
            block = block[:, channel : channel + 1]
        peak = np.maximum(block.max(initial=0), -block.min(initial=0))
        if not np.isfinite(peak):
            raise BadRow("NaN samples", f"{name} holds NaN or infinite samples.")
        if peak > _LOUDEST:
            self._warn(
                "wrong scale",
                f"{name} has samples as large as {peak:,.0f}, but floats have their full scale at 1. "
                "If these are 16-bit values, divide them by 32768, or keep them as int16.",
            )
        return block

    def _warn_of_cancelling(self) -> None:
        self._warn(
            "cancelling channels",
            f"{self._name} has channels that cancel each other, as when one is inverted. "
            "One of them is used in the place of their mix.",
        )


def _first_loud(energies: np.ndarray) -> np.ndarray:
    """[..., channels] to [...]. The very loudest would change from block to block where two are alike."""
    return np.argmax(energies >= energies.max(axis=-1, keepdims=True) / 4, axis=-1)
