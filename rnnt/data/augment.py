"""Augmentation of waveforms, set in gin as `Recipe.waveform_augmentations = [@AddNoise(), @RandomGain()]`.

Each is called as `augmentation(samples, sample_rate, rng)`, and returns as many float32 samples. It draws only from
`rng` and changes neither its input nor itself, so threads can share it and a resumed run repeats it exactly.
"""

import os

import gin
import numpy as np

from rnnt.config.ranges import Fraction
from rnnt.config.validation import checked
from rnnt.data.audio import read as audio
from rnnt.data.corpus import Utterance
from rnnt.data.sources import audio_paths
from rnnt.data.sources.audio_paths import absolute
from rnnt.errors import UserError
from rnnt.system import files, parallel

__all__ = ["AddNoise", "RandomGain", "TelephoneBand"]

_TELEPHONE_EDGES_HZ = (200, 300, 3400, 3700)  # The gain rises between the first two and falls between the last two.


@gin.register
@checked
class AddNoise:
    """Adds a random stretch of a random recording. It is read by seeking, and looped if it is too short.

    Args:
        folder: Recordings of noise or music, at any depth and any sample rate.
        min_snr_db: The lowest ratio of the clip's power to the added noise's. The ratio is uniform in decibels.
        max_snr_db: The highest such ratio.
        probability: The fraction of clips that get noise.

    Raises:
        UserError: If `folder` is not given or holds no audio, or a setting is out of range.
    """

    def __init__(
        self, folder: str | None = None, min_snr_db: float = 5.0, max_snr_db: float = 20.0, probability: Fraction = 0.5
    ) -> None:
        self._snr_db = _checked_range("AddNoise", "snr_db", min_snr_db, max_snr_db)
        self._probability = probability
        self._recordings = _recordings(folder)

    def __call__(self, samples: np.ndarray, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
        """Maps [samples] float32 at `sample_rate` to as many, with every random choice drawn from `rng`."""
        if rng.random() >= self._probability or not len(samples):
            return samples
        noise = self._draw(len(samples), sample_rate, rng)
        noise_power = _power(noise)
        if not noise_power:
            return samples  # No gain makes digital silence audible.
        snr_db = rng.uniform(*self._snr_db)
        scale = (_power(samples) / noise_power) ** 0.5 * 10 ** (-snr_db / 20)
        return samples + np.float32(scale) * noise

    def _draw(self, length: int, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
        recording = self._recordings[rng.integers(len(self._recordings))]
        seconds = max(length / sample_rate, 0.2)  # The very end of an MP3 file may not decode.
        if recording.duration > seconds:
            stretch = recording._replace(offset=rng.uniform(0, recording.duration - seconds), duration=seconds)
            return np.resize(audio.read_utterance(stretch, sample_rate), length)
        whole = audio.read_utterance(recording, sample_rate)
        shift = rng.integers(max(len(whole), 1))
        return np.resize(np.roll(whole, shift), length)


@gin.register
@checked
class RandomGain:
    """Scales a clip by a gain that is uniform in decibels. Samples are floats, so nothing clips.

    Args:
        min_db: The lowest gain.
        max_db: The highest gain.
        probability: The fraction of clips that are scaled.

    Raises:
        UserError: If `min_db` is above `max_db`, or `probability` is not from 0 to 1.
    """

    def __init__(self, min_db: float = -10.0, max_db: float = 10.0, probability: Fraction = 1.0) -> None:
        self._db = _checked_range("RandomGain", "db", min_db, max_db)
        self._probability = probability

    def __call__(self, samples: np.ndarray, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
        """Maps [samples] float32 at `sample_rate` to as many, with every random choice drawn from `rng`."""
        if rng.random() >= self._probability:
            return samples
        return samples * np.float32(10 ** (rng.uniform(*self._db) / 20))


@gin.register
@checked
class TelephoneBand:
    """A band-pass filter of 300 to 3,400 Hz, so that a model trained on wideband speech also suits telephone calls.

    Args:
        probability: The fraction of clips that are filtered.

    Raises:
        UserError: If `probability` is not from 0 to 1.
    """

    def __init__(self, probability: Fraction = 0.25) -> None:
        self._probability = probability

    def __call__(self, samples: np.ndarray, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
        """Maps [samples] float32 at `sample_rate` to as many, with every random choice drawn from `rng`."""
        if rng.random() >= self._probability:
            return samples
        # The padding keeps the filter's ringing from wrapping round, and a power of two keeps the transform quick.
        size = 1 << (len(samples) + sample_rate // 10).bit_length()
        ramp = np.interp(np.fft.rfftfreq(size, 1 / sample_rate), _TELEPHONE_EDGES_HZ, (0, 1, 1, 0))
        gain = np.sin(ramp * np.pi / 2) ** 2
        filtered = np.fft.irfft(np.fft.rfft(samples, size) * gain, size)
        return filtered[: len(samples)].astype(np.float32)


def _recordings(folder: str | None) -> list[Utterance]:
    if folder is None:
        raise UserError('AddNoise needs recordings. Set AddNoise.folder = "path/to/noise".')
    root = absolute(files.resolve(folder))
    paths = []
    for parent, names in audio_paths.walk(root):
        paths += [os.path.join(parent, name) for name in names if audio_paths.is_audio(name)]
    if not paths:
        raise UserError(f"AddNoise.folder is {root}, which is not a folder with audio files in it.")
    headers = parallel.thread_map(audio.read_header, paths)
    return [
        Utterance(path, path, header.seconds, "", origin="AddNoise.folder")
        for path, header in zip(paths, headers, strict=True)
    ]


def _power(samples: np.ndarray) -> float:
    return float(np.square(samples, dtype=np.float64).mean())


def _checked_range(owner: str, name: str, low: float, high: float) -> tuple[float, float]:
    if low > high:
        raise UserError(f"{owner}.min_{name} is {low}, above max_{name}, which is {high}. Swap them.")
    return low, high
