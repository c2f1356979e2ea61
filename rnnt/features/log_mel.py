"""The log-mel front end."""

import functools
from typing import Annotated, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from rnnt.config.ranges import Positive, Range, Share, Size
from rnnt.errors import UserError
from rnnt.features.base import Frontend
from rnnt.features.mel_filters import htk_filters, slaney_filters
from rnnt.ops.placement import op_by_op_on_gpu
from rnnt.structs import Padded, State

_MEL_SCALES = {"htk": htk_filters, "slaney": slaney_filters}


class _Overlap(NamedTuple):
    """The state of a stream whose frames start before their chunk does."""

    previous: tf.Tensor
    """[B, 1] the sample before the next chunk"""
    emphasized: tf.Tensor
    """[B, left context] the samples before it, after pre-emphasis"""
    overshoot: tf.Tensor
    """[B] int32, by how many samples it starts after the end of the audio; or 0"""


@gin.register
class LogMel(Frontend):
    """Normalised log-mel features.

    By default frame t starts at sample t * hop, and the audio is continued with zeros: S samples give ceil(S / hop)
    frames.

    Args:
        sample_rate: In Hz. Other audio is resampled to it.
        bins: The number of mel bands.
        window_ms: The length of a frame's Hann window. The FFT's size is the next power of two.
        hop_ms: The time from one frame to the next.
        preemphasis: The share of the previous sample that is subtracted from each.
        low_hz: Where the lowest band starts.
        high_hz: Where the highest band ends; by default at half the sample rate.
        floor: Added to the mel energies before the logarithm.
        normalization: "global" uses the training corpus's mean and variance, stored with the weights.
            "utterance" subtracts each utterance's own mean first; it evens out microphones, but cannot stream.
        utterance_variance: With "utterance", also divides by each utterance's own standard deviation.
        mel_scale: "htk", or "slaney", whose filters have equal areas, as in librosa and NeMo.
        centered: Frames as NeMo does: a symmetric window around sample t * hop, and floor(S / hop) frames.
        delay_frames: Puts so many frames before the audio's first, for a causal `DepthwiseSubsampling`.

    Raises:
        UserError: If a choice is unknown, or the bands do not lie between 0 and half the sample rate.
    """

    def __init__(
        self,
        sample_rate: Annotated[int, Range(at_least=1000, at_most=768_000)] = 16000,
        bins: Size = 80,
        window_ms: Annotated[float, Range(at_least=1, at_most=1000)] = 25.0,
        hop_ms: Annotated[float, Range(at_least=1, at_most=1000)] = 10.0,
        preemphasis: Share = 0.97,
        low_hz: float = 20.0,
        high_hz: float | None = None,
        floor: Positive = 1e-7,
        normalization: str = "global",
        utterance_variance: bool = False,
        mel_scale: str = "htk",
        centered: bool = False,
        delay_frames: int = 0,
    ) -> None:
        hop = round(sample_rate * hop_ms / 1000)
        super().__init__("log_mel", sample_rate, bins, hop, normalization, utterance_variance)
        high_hz = sample_rate / 2 if high_hz is None else high_hz
        if not 0 <= low_hz < high_hz <= sample_rate / 2:
            raise UserError(f"LogMel needs 0 <= low_hz < high_hz <= {sample_rate / 2:g}, half of the sample rate.")
        if mel_scale not in _MEL_SCALES:
            raise UserError(f"LogMel.mel_scale is {mel_scale!r}; choose one of {tuple(_MEL_SCALES)}.")
        if delay_frames < 0:
            raise UserError(f"LogMel.delay_frames is {delay_frames}; it must be at least 0.")
        self.window = round(sample_rate * window_ms / 1000)
        self.preemphasis, self.floor, self.centered = preemphasis, floor, centered
        self.delay = delay_frames * hop
        self._left_context = self.delay + ((self.window + 1) // 2 if centered else 0)
        self.lookahead = max(self.window - hop - self._left_context, 0)
        self._fft_size = 1 << (self.window - 1).bit_length()
        self._filters = _MEL_SCALES[mel_scale](np.fft.rfftfreq(self._fft_size, 1 / sample_rate), bins, low_hz, high_hz)
        self._sparse = False

    def extract(self, audio: Padded) -> Padded:
        samples = self._emphasized(audio, tf.zeros([tf.shape(audio.values)[0], 1]))
        frames = tf.maximum(self._frame_count(tf.shape(samples)[1]), 1)
        missing = tf.maximum(frames * self.hop + self.lookahead - tf.shape(samples)[1], 0)
        values = self._log_mel(tf.pad(samples, [[0, 0], [self._left_context, missing]]), frames)
        return Padded(values, self._frame_count(audio.lengths))

    def initial_state(self, batch_size: tf.Tensor | int) -> State:
        previous = tf.zeros([batch_size, 1])
        if not self._left_context:
            return previous
        return _Overlap(previous, tf.zeros([batch_size, self._left_context]), tf.zeros([batch_size], tf.int32))

    def extract_chunk(self, audio: Padded, state: State) -> tuple[Padded, State]:
        advance = tf.shape(audio.values)[1] - self.lookahead
        previous = audio.zeroed()[:, -self.lookahead - 1][:, None]
        if self._left_context:
            samples = tf.concat([state.emphasized, self._emphasized(audio, state.previous)], axis=1)
            remaining = tf.maximum(audio.lengths - state.overshoot, -self.delay)
            overlap = tf.ensure_shape(samples[:, advance : advance + self._left_context], state.emphasized.shape)
            state = _Overlap(previous, overlap, tf.maximum(advance - remaining, 0))
        else:
            samples, remaining, state = self._emphasized(audio, state), audio.lengths, previous
        values = self._log_mel(samples, advance // self.hop)
        return Padded(values, tf.minimum(self._frame_count(remaining), tf.shape(values)[1])), state

    def prepare_for_export(self) -> None:
        """Hides the mel filters from quantizers, which take any matrix product: a spectrum does not fit in 8 bits."""
        self._sparse = True

    def _emphasized(self, audio: Padded, before: tf.Tensor) -> tf.Tensor:
        previous = tf.concat([before, audio.values], axis=1)[:, :-1]
        return Padded(audio.values - self.preemphasis * previous, audio.lengths).zeroed()

    def _frame_count(self, samples: tf.Tensor) -> tf.Tensor:
        return (samples + (self.delay + (0 if self.centered else self.hop - 1))) // self.hop

    def _log_mel(self, samples: tf.Tensor, frames: tf.Tensor) -> tf.Tensor:
        """The first `frames` of [B, S] samples, of which there are enough."""
        if self._left_context:
            samples = samples[:, : (frames - 1) * self.hop + self.window]
        window = functools.partial(tf.signal.hann_window, periodic=not self.centered)
        spectrum = tf.signal.stft(samples, self.window, self.hop, self._fft_size, window)
        power = tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))
        if self._sparse:
            energies = _sparse_product(power, self._filters)
        else:  # A GPU would compute tensordot's shapes, and the host would wait for them.
            energies = power @ self._filters if op_by_op_on_gpu() else tf.tensordot(power, self._filters, 1)
        return tf.math.log(energies + self.floor)


def _sparse_product(x: tf.Tensor, filters: np.ndarray) -> tf.Tensor:
    """`x @ filters`, as a weighted sum of the few inputs under each filter."""
    taps = np.argsort(-filters.T, axis=1, kind="stable")[:, : np.count_nonzero(filters, axis=0).max()]
    return tf.reduce_sum(tf.gather(x, taps.astype(np.int32), axis=2) * np.take_along_axis(filters.T, taps, 1), axis=3)
