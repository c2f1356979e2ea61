"""A model as the encoder, decoder and joiner that sherpa-onnx calls.

It passes tensors by their position, with channels before time, and counts the blank as the last token.
"""

import numpy as np
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.inference.exports.backends import Traced
from rnnt.inference.exports.functions import FlatState, Tensors, traced
from rnnt.inference.exports.sherpa.features import SherpaFeatures
from rnnt.models import Transducer
from rnnt.structs import BLANK, Context, Padded

_NEVER = -1e4  # As a log-probability.

OUTPUTS = {
    "encoder": ("encoded", "encoded_lengths", "new_cache", "new_delayed", "new_unused"),
    "decoder": ("predicted", "predicted_lengths", "new_state", "new_unused"),
    "joiner": ("logits",),
}
"""Each function's, in their order. An offline encoder has the first two."""


class SherpaFunctions:
    """A model's export for sherpa-onnx.

    Args:
        model: In float32.
        chunk: The encoder's attention chunk, in frames; None is offline.
        streaming: Whether the encoder takes one `chunk` at a time.

    Raises:
        UserError: If sherpa-onnx cannot run the model.
    """

    def __init__(self, model: Transducer, chunk: int | None, streaming: bool) -> None:
        if streaming and model.joiner.durations:
            raise UserError("sherpa-onnx's streaming search knows no durations. Leave out --stream for a TDT model.")
        self._model, self._chunk, self._streaming = model, chunk, streaming
        self.features = SherpaFeatures(model.frontend, streaming)
        self.predictor_state = FlatState(model.predictor.initial_state(1))
        self._delay = model.frontend.delay // model.frontend.hop
        if streaming:
            self.stream_state = FlatState(model.encoder.initial_state(1))
            self._chunk_features = (chunk or 1) * model.encoder.stride

    def metadata(self) -> dict[str, str]:
        """What sherpa-onnx reads from the encoder's file."""
        model = self._model
        values: dict[str, object] = {
            "model_type": "EncDecRNNTBPEModel",
            "vocab_size": model.joiner.vocabulary - 1,
            "feat_dim": self.features.bands,
            "normalize_type": "NA",
            "subsampling_factor": model.encoder.stride,
            "pred_rnn_layers": 1,
            "pred_hidden": self.predictor_state.size,
            "is_tdt": int(bool(model.joiner.durations)),
            "url": "tdt" if model.joiner.durations else "rnnt",  # Its earlier releases look for "tdt" here instead.
        }
        if self._streaming:
            values |= dict.fromkeys(["window_size", "chunk_shift"], self._chunk_features)
            for name, shape in zip(("channel", "time"), self._cache_shapes(), strict=True):
                values |= {f"cache_last_{name}_dim{axis}": size for axis, size in enumerate(shape, 1)}
        return {key: str(value) for key, value in values.items()}

    def trace(self) -> Traced:
        """Each function by its name, traced for the model as it is now."""
        model, spec = self._model, tf.TensorSpec
        width = model.joiner.project_encoder(tf.zeros([1, model.encoder.width])).shape[1]
        joint, state = spec([None, width, 1]), spec([1, None, self.predictor_state.size])
        tokens, counts, lengths = spec([None, 1], tf.int32), spec([None], tf.int32), spec([None], tf.int64)
        if self._streaming:
            features = spec([None, self.features.bands, self._chunk_features])
            cache, delayed = (spec([None, *shape]) for shape in self._cache_shapes())
            encoder = traced(
                self.step, features=features, lengths=lengths, cache=cache, delayed=delayed, unused=lengths
            )
        else:
            encoder = traced(self.encoder, features=spec([None, self.features.bands, None]), lengths=lengths)
        return {
            "encoder": encoder,
            "decoder": traced(self.decoder, tokens=tokens, lengths=counts, state=state, unused=state),
            "joiner": traced(self.joiner, encoded=joint, predicted=joint),
        }

    def encoder(self, features: tf.Tensor, lengths: tf.Tensor) -> Tensors:
        values = tf.pad(self.features(_swapped(features)), [[0, 0], [self._delay, 0], [0, 0]])
        normalized = self._model.frontend.normalize(Padded(values, tf.cast(lengths, tf.int32) + self._delay))
        return self._encoded(self._model.encoder(normalized, Context(chunk=self._chunk)))

    def step(
        self, features: tf.Tensor, lengths: tf.Tensor, cache: tf.Tensor, delayed: tf.Tensor, unused: tf.Tensor
    ) -> Tensors:
        """`delayed` holds the last frames of the chunk before, for a model that lags the audio, and one to spare."""
        joined, count = tf.concat([delayed[:, 0], self.features(_swapped(features))], 1), self._chunk_features
        normalized = self._model.frontend.normalize(Padded(joined[:, 1 : count + 1], tf.cast(lengths, tf.int32)))
        encoded, state = self._model.encoder.step(normalized, self.stream_state.unpack(cache[:, 0, 0]))
        after = {"new_cache": self.stream_state.pack(state)[:, None, None], "new_delayed": joined[:, None, count:]}
        return {**self._encoded(encoded), **after, "new_unused": unused}

    def decoder(self, tokens: tf.Tensor, lengths: tf.Tensor, state: tf.Tensor, unused: tf.Tensor) -> Tensors:
        ours = tf.where(tokens < self._model.joiner.vocabulary - 1, tokens + 1, BLANK)
        outputs, after = self._model.predictor(ours, self.predictor_state.unpack(state[0]), Context())
        return {
            "predicted": self._model.joiner.project_predictor(outputs[:, 0])[..., None],
            "predicted_lengths": lengths,
            "new_state": self.predictor_state.pack(after)[None],
            "new_unused": unused,
        }

    def joiner(self, encoded: tf.Tensor, predicted: tf.Tensor) -> Tensors:
        """Gives log-probabilities, which serve as logits whatever the joiner's own mean."""
        joiner = self._model.joiner
        logits = joiner(encoded[..., 0], predicted[..., 0])
        blank, labels = tf.split(joiner.log_probs(logits), [1, joiner.vocabulary - 1], axis=1)
        parts = [labels, blank]
        if joiner.durations:
            parts.append(self._durations(joiner.duration_log_probs(logits), blank >= tf.reduce_max(labels, 1, True)))
        return {"logits": tf.concat(parts, 1)[:, None, None]}

    def _durations(self, log_probs: tf.Tensor, is_blank: tf.Tensor) -> tf.Tensor:
        """sherpa-onnx takes a duration's place for its length, and moves a blank of duration 0 on by one frame."""
        joiner = self._model.joiner
        lengths = np.arange(joiner.durations[-1] + 1)
        spread = tf.gather(log_probs, np.searchsorted(joiner.durations, lengths).astype(np.int32), axis=1)
        spread += np.where(np.isin(lengths, joiner.durations), 0, _NEVER).astype(np.float32)
        if joiner.zero_duration_blank:
            return spread
        return spread + tf.cast(is_blank, tf.float32) * np.where(lengths == 0, _NEVER, 0).astype(np.float32)

    def _encoded(self, encoded: Padded) -> Tensors:
        frames = self._model.joiner.project_encoder(encoded.values)
        return {"encoded": _swapped(frames), "encoded_lengths": tf.cast(encoded.lengths, tf.int64)}

    def _cache_shapes(self) -> tuple[list[int], list[int]]:
        return [1, 1, self.stream_state.size], [1, self._delay + 1, self._model.frontend.width]


def _swapped(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, [0, 2, 1])
