"""The log-mel front end, and its mel filter banks."""

from typing import Annotated, Literal, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from rnnt.config.ranges import Fraction, Natural, NonNegative, Positive, Range, Size
from rnnt.config.validation import checked
from rnnt.errors import UserError
from rnnt.features.base import Frontend, Normalization
from rnnt.ops.devices import op_by_op_on_gpu
from rnnt.structs import Padded, State

WINDOW_POWERS = {"hann": 1.0, "povey": 0.85}
"""Each window is a Hann window to this power."""

_KNEE_HZ = 1000.0  # Slaney's scale is linear up to here.
_KNEE_MELS = 15.0
_LOG_STEP = np.log(6.4) / 27


class _Overlap(NamedTuple):
    """The state of a stream whose frames start before their chunk does."""

    previous: tf.Tensor
    """[B, 1] the sample before the next chunk"""
    emphasized: tf.Tensor
    """[B, left context] the samples before it, after pre-emphasis"""
    overshoot: tf.Tensor
    """[B] int32, by how many samples it starts after the end of the audio; or 0"""


@gin.register
@checked
class LogMel(Frontend):
    """Normalised log-mel features.

    By default frame t starts at sample t * hop, and the audio is continued with zeros: S samples give ceil(S / hop)
    frames.

    Args:
        sample_rate: In Hz. Other audio is resampled to it.
        bins: The number of mel bands.
        window_ms: The length of a frame's window. The FFT's size is the next power of two.
        hop_ms: The time from one frame to the next.
        preemphasis: The fraction of the previous sample that is subtracted from each.
        low_hz: Where the lowest band starts.
        high_hz: Where the highest band ends; by default at half the sample rate.
        floor: Added to the mel energies before the logarithm.
        normalization: "global" uses the training corpus's mean and variance, stored with the weights.
            "utterance" subtracts each utterance's own mean first; it evens out microphones, but cannot stream.
        utterance_variance: With "utterance", also divides by each utterance's own standard deviation.
        mel_scale: "htk", or "slaney", whose filters have equal areas, as in librosa and NeMo.
        centered: Frames as NeMo does: a symmetric window around sample t * hop, and floor(S / hop) frames.
        delay_frames: Puts so many frames before the audio's first, for a causal `DepthwiseSubsampling`.
        window_shape: "hann", or Kaldi's "povey", which is a symmetric Hann window to the power of 0.85.
        kaldi_frames: Frames as Kaldi does without `snip_edges`: around sample (t + 1/2) * hop, and round(S / hop) of
            them. Beyond its ends the audio still counts as zeros.
        min_energy: A lower mel energy is raised to this, before `floor` is added.

    Attributes:
        window: The samples in a frame.
        filters: [frequencies, bins] the weights of the mel bands.

    Raises:
        UserError: If the bands do not lie below half the sample rate, or both `centered` and `kaldi_frames` are set.
    """

    def __init__(
        self,
        sample_rate: Annotated[int, Range(at_least=1000, at_most=768_000)] = 16000,
        bins: Size = 80,
        window_ms: Annotated[float, Range(at_least=1, at_most=1000)] = 25.0,
        hop_ms: Annotated[float, Range(at_least=1, at_most=1000)] = 10.0,
        preemphasis: Fraction = 0.97,
        low_hz: NonNegative = 20.0,
        high_hz: Positive | None = None,
        floor: Positive = 1e-7,
        normalization: Normalization = "global",
        utterance_variance: bool = False,
        mel_scale: Literal["htk", "slaney"] = "htk",
        centered: bool = False,
        delay_frames: Natural = 0,
        window_shape: Literal["hann", "povey"] = "hann",
        kaldi_frames: bool = False,
        min_energy: NonNegative = 0.0,
    ) -> None:
        hop = round(sample_rate * hop_ms / 1000)
        super().__init__("log_mel", sample_rate, bins, hop, normalization, utterance_variance)
        high_hz = sample_rate / 2 if high_hz is None else high_hz
        if not low_hz < high_hz <= sample_rate / 2:
            raise UserError(f"LogMel needs low_hz < high_hz <= {sample_rate / 2:g}, half of the sample rate.")
        if centered and kaldi_frames:
            raise UserError("LogMel.centered and LogMel.kaldi_frames place the frames differently. Set one to False.")
        self.window = round(sample_rate * window_ms / 1000)
        self.preemphasis = preemphasis
        self.floor = floor
        self.centered = centered
        self.delay = delay_frames * hop
        self.window_shape = window_shape
        self.kaldi_frames = kaldi_frames
        self.min_energy = min_energy
        if centered:
            lead = (self.window + 1) // 2
            self._rounding = 0
        elif kaldi_frames:
            lead = max(self.window // 2 - hop // 2, 0)
            self._rounding = hop // 2
        else:
            lead = 0
            self._rounding = hop - 1
        self._left_context = self.delay + lead
        self.lookahead = max(self.window - hop - self._left_context, 0)
        self._fft_size = 1 << (self.window - 1).bit_length()
        frequencies = np.fft.rfftfreq(self._fft_size, 1 / sample_rate)
        make_filters = htk_filters if mel_scale == "htk" else slaney_filters
        self.filters = make_filters(frequencies, bins, low_hz, high_hz)
        self._exporting = False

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
            samples = self._emphasized(audio, state)
            remaining = audio.lengths
            state = previous
        values = self._log_mel(samples, advance // self.hop)
        return Padded(values, tf.minimum(self._frame_count(remaining), tf.shape(values)[1])), state

    def compress(self, energies: tf.Tensor) -> tf.Tensor:
        """Takes the logarithm of [..., bins] mel energies, with this front end's floor."""
        if self.min_energy:
            energies = tf.maximum(energies, self.min_energy)
        return tf.math.log(energies + self.floor)

    def prepare_for_export(self) -> None:
        """Hides the mel filters from quantizers, which take any matrix product: a spectrum does not fit in 8 bits."""
        self._exporting = True

    def _emphasized(self, audio: Padded, before: tf.Tensor) -> tf.Tensor:
        previous = tf.concat([before, audio.values], axis=1)[:, :-1]
        return Padded(audio.values - self.preemphasis * previous, audio.lengths).zeroed()

    def _frame_count(self, samples: tf.Tensor) -> tf.Tensor:
        return (samples + (self.delay + self._rounding)) // self.hop

    def _log_mel(self, samples: tf.Tensor, frames: tf.Tensor) -> tf.Tensor:
        """The first `frames` of [B, S] samples, of which there are enough."""
        if self._left_context:
            samples = samples[:, : (frames - 1) * self.hop + self.window]
        spectrum = tf.signal.stft(samples, self.window, self.hop, self._fft_size, self._window)
        power = tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))
        if self._exporting:
            energies = sparse_product(power, self.filters)
        elif op_by_op_on_gpu():  # A GPU would compute tensordot's shapes, and the host would wait for them.
            energies = power @ self.filters
        else:
            energies = tf.tensordot(power, self.filters, 1)
        return self.compress(energies)

    def _window(self, length: int, dtype: tf.DType) -> tf.Tensor:
        if self.window_shape == "hann":
            return tf.signal.hann_window(length, not self.centered, dtype)
        return tf.constant(np.hanning(self.window) ** WINDOW_POWERS[self.window_shape], dtype)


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
    if hz < _KNEE_HZ:
        return _KNEE_MELS * hz / _KNEE_HZ
    return _KNEE_MELS + np.log(hz / _KNEE_HZ) / _LOG_STEP


def _triangles(frequencies: np.ndarray, corners: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(frequencies, corners[i : i + 3], [0, 1, 0]) for i in range(len(corners) - 2)], axis=1)


def sparse_product(x: tf.Tensor, filters: np.ndarray) -> tf.Tensor:
    """`x @ filters`, as a weighted sum of the few inputs under each filter."""
    widest = np.count_nonzero(filters, axis=0).max()
    taps = np.argsort(-filters.T, axis=1, kind="stable")[:, :widest]
    weights = np.take_along_axis(filters.T, taps, 1)
    return tf.reduce_sum(tf.gather(x, taps.astype(np.int32), axis=2) * weights, axis=3)
