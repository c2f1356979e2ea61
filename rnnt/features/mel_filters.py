"""Banks of triangular filters on a mel scale. Each function returns [frequencies, bins] float32 weights."""

import numpy as np

_KNEE_HZ, _KNEE_MELS = 1000.0, 15.0  # Slaney's scale is linear up to here.
_LOG_STEP = np.log(6.4) / 27


def htk_filters(frequencies: np.ndarray, bins: int, low_hz: float, high_hz: float) -> np.ndarray:
    """Triangles of height 1, evenly spaced on HTK's mel scale."""
    corners = 700 * np.expm1(np.linspace(np.log1p(low_hz / 700), np.log1p(high_hz / 700), bins + 2))
    return _triangles(frequencies, corners).astype(np.float32)


def slaney_filters(frequencies: np.ndarray, bins: int, low_hz: float, high_hz: float) -> np.ndarray:
    """Triangles of area 1, evenly spaced on the mel scale of Slaney's Auditory Toolbox."""
    mels = np.linspace(_slaney_mels(low_hz), _slaney_mels(high_hz), bins + 2)
    corners = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
    return (_triangles(frequencies, corners) * 2 / (corners[2:] - corners[:-2])).astype(np.float32)


def _slaney_mels(hz: float) -> float:
    return _KNEE_MELS * hz / _KNEE_HZ if hz < _KNEE_HZ else _KNEE_MELS + np.log(hz / _KNEE_HZ) / _LOG_STEP


def _triangles(frequencies: np.ndarray, corners: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(frequencies, corners[i : i + 3], [0, 1, 0]) for i in range(len(corners) - 2)], axis=1)
