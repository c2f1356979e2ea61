"""From the features that sherpa-onnx computes to those that a model was trained on.

sherpa-onnx takes only the number of mel bands from a model. `sherpa_onnx.gin` gives a model just its features. For any
other `LogMel` with the same frames, we ask it for as many bands as the FFT can fill, and mix the model's from those.
"""

import numpy as np
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.features.log_mel import WINDOW_POWERS, LogMel, sparse_product
from rnnt.features.mel_filters import slaney_filters
from rnnt.module import Module

_WINDOW_SECONDS, _HOP_SECONDS, _PREEMPHASIS = 0.025, 0.010, 0.97
_BELOW_NYQUIST_HZ, _STREAMING_HIGH_HZ = 400, 8000
_MIN_ENERGY = 2.0**-23  # Offline, it raises a lower energy to this.
_STREAMING_FLOOR = 2.0**-24  # In a stream, it adds this to every energy.
_BELOW_MIN_ENERGY = 0.25  # The share of it that best stands for the lower energies of real speech.
_MOST_BANDS, _LEAST_AREA, _FITTING_STEPS = 256, 0.2, 200


class SherpaFeatures:
    """Turns sherpa-onnx's log-mel frames into those of `frontend.extract`.

    Args:
        frontend: The model's.
        streaming: Whether they come from its `OnlineRecognizer`, whose window and bands are not the offline ones.

    Attributes:
        bands: How many to ask of sherpa-onnx.
        is_exact: Whether the model gets just what it was trained on, but for an utterance's first and last frame.
        setting: The shipped config with which that is so.

    Raises:
        UserError: If the front end's features cannot be made from sherpa-onnx's.
    """

    def __init__(self, frontend: Module, streaming: bool) -> None:
        self.setting = "sherpa_onnx_streaming.gin" if streaming else "sherpa_onnx.gin"
        if obstacle := _obstacle(frontend, streaming):
            raise UserError(
                f"sherpa-onnx computes the features itself, and cannot give this model its own: {obstacle}. Train or "
                f"fine-tune it with --gin_file={self.setting} after the recipe, or pass --format=onnx."
            )
        self._frontend, self._streaming = frontend, streaming
        frequencies = np.linspace(0, frontend.sample_rate / 2, len(frontend.filters))
        high_hz = _STREAMING_HIGH_HZ if streaming else frontend.sample_rate / 2 - _BELOW_NYQUIST_HZ
        self._mixing = None
        if np.array_equal(frontend.filters, slaney_filters(frequencies, frontend.width, 0, high_hz)):
            self.bands = frontend.width
        else:
            filters = _finest_filters(frequencies, high_hz)
            self.bands, self._mixing = filters.shape[1], _mixing(filters, frontend.filters)
        shape, min_energy = ("hann", 0) if streaming else ("povey", _MIN_ENERGY)
        self._gain = _window_energy(frontend.window_shape) / _window_energy(shape)
        same_frames = frontend.kaldi_frames and frontend.window_shape == shape
        self.is_exact = same_frames and self._mixing is None and frontend.min_energy >= min_energy

    def __call__(self, log_mel: tf.Tensor) -> tf.Tensor:
        """From [B, T, `bands`] to [B, T, `frontend.width`]."""
        energies = tf.exp(log_mel)
        if self._streaming:
            energies = tf.maximum(energies - _STREAMING_FLOOR, 0.0)
        else:
            energies = tf.where(energies < 1.001 * _MIN_ENERGY, _BELOW_MIN_ENERGY * _MIN_ENERGY, energies)
        if self._mixing is not None:
            energies = sparse_product(energies, self._mixing)
        return self._frontend.compress(self._gain * energies)


def _obstacle(frontend: Module, streaming: bool) -> str | None:
    if type(frontend) is not LogMel:
        return f"its front end is a {type(frontend).__name__}, not a LogMel"
    rate = frontend.sample_rate
    if (frontend.window, frontend.hop) != (int(_WINDOW_SECONDS * rate), int(_HOP_SECONDS * rate)):
        return f"it takes {frontend.window} samples every {frontend.hop} at {rate} Hz, not 25 ms every 10 ms"
    if frontend.preemphasis != _PREEMPHASIS:
        return f"LogMel.preemphasis is {frontend.preemphasis}, not {_PREEMPHASIS}"
    if streaming and rate != 2 * _STREAMING_HIGH_HZ:
        return f"SAMPLE_RATE is {rate}, and a stream needs {2 * _STREAMING_HIGH_HZ}"
    return None


def _finest_filters(frequencies: np.ndarray, high_hz: float) -> np.ndarray:
    """The bank with the most bands of which none falls between two frequencies. sherpa-onnx takes no empty band."""
    banks = (slaney_filters(frequencies, bands, 0, high_hz) for bands in range(_MOST_BANDS, 0, -4))
    return next(bank for bank in banks if bank.sum(0).min() * frequencies[1] > _LEAST_AREA)


def _mixing(given: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The [given, wanted] weights with which one bank of filters comes closest to another.

    They are fitted by multiplicative updates (Lee and Seung 2001), which keep them positive: a weak band beside a
    strong one would not survive a subtraction. The highest given band stands in for the frequencies above it.
    """
    given, wanted = given.astype(np.float64), wanted.astype(np.float64)
    overlaps, gram = given.T @ wanted, given.T @ given
    weights = (overlaps > 0).astype(np.float64)
    for _ in range(_FITTING_STEPS):
        weights *= overlaps / np.maximum(gram @ weights, 1e-30)
    above = np.flatnonzero(given.any(1))[-1] + 1
    weights[-1] += wanted[above:].sum(0) / given[:, -1].sum()
    return weights.astype(np.float32)


def _window_energy(shape: str) -> float:
    return float(np.mean(np.hanning(400) ** (2 * WINDOW_POWERS[shape])))
