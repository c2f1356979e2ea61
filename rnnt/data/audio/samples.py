"""Arrays and blocks of samples, of any type, rate and layout, as mono float32."""

import numpy as np
import numpy.typing as npt
import soxr

from rnnt.data import limits
from rnnt.data.audio.mixing import Mixer
from rnnt.data.problems import BadRow, log_once
from rnnt.errors import UserError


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
        if samples.ndim > 2 or not 1 <= samples.shape[1] <= limits.MAX_CHANNELS:
            raise UserError(f"A block must have the shape [samples] or [samples, channels], not {list(samples.shape)}.")
        mono = self._mixer.mix_live(samples)
        return mono if self._resampler is None else self._resampler.resample_chunk(mono)

    def flush(self) -> np.ndarray:
        """What the resampler still holds, once the audio has ended."""
        nothing = np.zeros(0, np.float32)
        return nothing if self._resampler is None else self._resampler.resample_chunk(nothing, last=True)


def check_format(name: str, rate: int, channels: int) -> None:
    """Raises `BadRow`, calling the audio `name`, if its rate or its number of channels is outside the limits."""
    if channels > limits.MAX_CHANNELS:
        raise BadRow("over a limit", f"{name} has {channels} channels, and the limit is {limits.MAX_CHANNELS}.")
    if not limits.MIN_SAMPLE_RATE <= rate <= limits.MAX_SAMPLE_RATE:
        bounds = f"{limits.MIN_SAMPLE_RATE:,} to {limits.MAX_SAMPLE_RATE:,} Hz"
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
