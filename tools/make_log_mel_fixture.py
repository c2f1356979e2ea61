"""Stores what librosa computes for the tests of `LogMel`: `python -m tools.make_log_mel_fixture OUTPUT.npz`.

librosa compiles its kernels when it is first used, which would take the tests a minute.
"""

import sys
from typing import Any

import librosa
import numpy as np
import scipy.signal


def main(output: str) -> None:
    arrays: dict[str, Any] = {}
    for rate, size, bins in ((16000, 512, 80), (8000, 256, 40)):
        samples = np.random.default_rng(0).normal(0, 0.1, rate // 4 + 37).astype(np.float32)
        window, hop = rate // 40, rate // 100
        # librosa centres its window in the FFT's span.
        emphasized = np.pad(scipy.signal.lfilter([1, -0.97], [1], samples), ((size - window) // 2, size))
        energies = librosa.feature.melspectrogram(
            y=emphasized, sr=rate, n_fft=size, win_length=window, hop_length=hop, center=False,
            n_mels=bins, fmin=20, htk=True, norm=None,
        )  # fmt: skip
        arrays |= {f"samples_{rate}": samples, f"energies_{rate}": energies.T.astype(np.float32)}
    np.savez(output, **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
