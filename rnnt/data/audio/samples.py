"""From channels to mono, with an ear for what would silently ruin it: channels that cancel, and a wrong scale."""

import numpy as np
import numpy.typing as npt
import soxr

from rnnt.data import problems
from rnnt.data.problems import BadRow, Warn, log_once
from rnnt.errors import UserError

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


def convert_samples(array: npt.ArrayLike, from_rate: int, to_rate: int) -> np.ndarray:
    """Mixes an array down and resamples it.

    Args:
        array: [samples], [samples, channels] or [channels, samples]; the shorter axis holds the channels.
            Floats have full scale at 1. Integers of 8, 16 or 32 bits are scaled from their full range to [-1, 1).
        from_rate: The rate of `array`, in hertz.
        to_rate: The rate of the result.

    Returns:
        [samples] float32.

    Raises:
        UserError: If the array has another shape or type, is not finite, or exceeds a limit on channels or rate.
    """
    samples = as_frames(array, from_rate)
    mono = Mixer("The array", log_once()).mix(samples)
    return resample(mono, from_rate, to_rate) if samples.size else mono


def as_frames(array: npt.ArrayLike, sample_rate: int) -> np.ndarray:
    """Returns what `convert_samples` takes as a new [samples, channels] float32 array."""
    samples = as_float(np.asarray(array))
    if samples.ndim not in (1, 2):
        shape = list(samples.shape)
        raise BadRow("malformed row", f"Audio must have the shape [samples] or [samples, channels], not {shape}.")
    if not samples.size:
        return np.zeros((0, 1), np.float32)
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    check_format("The array", sample_rate, samples.shape[1])
    return samples


class BlockConverter:
    """`convert_samples` for audio that arrives in blocks. Where the blocks end never changes the samples.

    Args:
        from_rate: The rate of the blocks, in hertz.
        to_rate: The rate of the results.

    Raises:
        UserError: If `from_rate` is outside the limits.
    """

    def __init__(self, from_rate: int, to_rate: int) -> None:
        check_format("The audio", from_rate, 1)
        self._resampler = None if from_rate == to_rate else soxr.ResampleStream(from_rate, to_rate, 1)
        self._mixer, self._half_sample = Mixer("The audio", log_once()), b""

    def convert(self, block: npt.ArrayLike | bytes) -> np.ndarray:
        """Converts the next block.

        Args:
            block: [samples], [samples, channels], or the bytes of 16-bit little-endian mono PCM.

        Returns:
            [samples] float32. The resampler holds some back for the next call.

        Raises:
            UserError: If the block has another shape or type, or is not finite.
        """
        if isinstance(block, bytes | bytearray):
            data = self._half_sample + block
            block, self._half_sample = np.frombuffer(data, "<i2", len(data) // 2), data[len(data) // 2 * 2 :]
        samples = as_float(np.asarray(block))
        if samples.ndim < 2:
            samples = samples.reshape(-1, 1)
        if samples.ndim > 2 or not 1 <= samples.shape[1] <= problems.MAX_CHANNELS:
            raise UserError(f"A block must have the shape [samples] or [samples, channels], not {list(samples.shape)}.")
        mono = self._mixer.mix_live(samples)
        return mono if self._resampler is None else self._resampler.resample_chunk(mono)

    def flush(self) -> np.ndarray:
        """What the resampler still holds, once the audio has ended."""
        nothing = np.zeros(0, np.float32)
        return nothing if self._resampler is None else self._resampler.resample_chunk(nothing, last=True)


def check_format(name: str, rate: int, channels: int) -> None:
    """Raises `BadRow`, calling the audio `name`, if its rate or its number of channels is outside the limits."""
    if channels > problems.MAX_CHANNELS:
        raise BadRow("over a limit", f"{name} has {channels} channels, and the limit is {problems.MAX_CHANNELS}.")
    if not problems.MIN_SAMPLE_RATE <= rate <= problems.MAX_SAMPLE_RATE:
        bounds = f"{problems.MIN_SAMPLE_RATE:,} to {problems.MAX_SAMPLE_RATE:,} Hz"
        raise BadRow("over a limit", f"{name} has a sample rate of {rate:,} Hz, and the limits are {bounds}.")


def as_float(array: np.ndarray) -> np.ndarray:
    """Returns a new float32 array, in which integers are scaled from their full range to [-1, 1)."""
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    if array.dtype.kind not in "iu" or array.itemsize > 4:
        advice = "Pass floats in [-1, 1], or int16."
        raise BadRow("malformed row", f"Samples of type {array.dtype} have no known scale. {advice}")
    half_range = 2.0 ** (8 * array.itemsize - 1)
    return array.astype(np.float32) / half_range - (array.dtype.kind == "u")


def resample(samples: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    """Resamples [samples]. At equal rates it returns the same array."""
    return samples if from_rate == to_rate else soxr.resample(samples, from_rate, to_rate)
