"""Decoded training audio in a temporary file, so that each clip is decoded once rather than in every epoch."""

import logging
import os
import shutil
import tempfile
import threading
import weakref

import numpy as np

from rnnt.data.audio.reading import read_utterance
from rnnt.data.corpus import Utterance

_log = logging.getLogger(__name__)

_MAX_BYTES = 16e9  # 69 hours at 16 kHz.
_SAMPLE_BYTES = 4


class AudioCache:
    """A `read_utterance` that keeps what it has decoded. It returns the same samples, and is thread-safe.

    The file has no name, so it disappears with the process, however that ends.

    Args:
        seconds: Of the audio that will be read.
        sample_rate: In hertz.

    Attributes:
        enabled: Whether new clips are kept: not if the audio needs over 16 GB or half the free space of `TMPDIR`.
    """

    def __init__(self, seconds: float, sample_rate: int) -> None:
        room = min(_MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free / 2)
        self.enabled = _SAMPLE_BYTES * sample_rate * seconds <= room
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._spans: dict[tuple[Utterance, int], tuple[int, int]] = {}
        self._lock = threading.Lock()

    def __call__(self, utterance: Utterance, sample_rate: int) -> np.ndarray:
        if span := self._spans.get((utterance, sample_rate)):
            start, size = span
            return np.frombuffer(os.pread(self._file.fileno(), size, start), np.float32).copy()
        samples = read_utterance(utterance, sample_rate)
        if self.enabled and not utterance.row_audio:  # A Python row may give other samples each time.
            self._keep((utterance, sample_rate), samples)
        return samples

    def _keep(self, key: tuple[Utterance, int], samples: np.ndarray) -> None:
        with self._lock:
            try:
                start = self._file.tell()
                size = self._file.write(samples.tobytes())
            except OSError as error:
                self.enabled = False
                _log.warning("No more decoded audio is cached (%s). Set TMPDIR to a larger disk.", error.strerror)
                return
            if size == samples.nbytes:  # A disk that is about to fill takes only a part.
                self._spans[key] = start, size
