"""An export's predictor and joiner with the methods of a run's, so that every search takes them."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from rnnt.inference.exports.backends import Call
from rnnt.inference.exports.folder import Settings
from rnnt.structs import Context

Tensors = dict[str, tf.Tensor]


class ExportedModel:
    """Stands in for a `Transducer` in a traced search, and leaves the arithmetic to the export's own runtime.

    Args:
        function: From a function's name to the function.
        vocabulary: V.

    Attributes:
        width: J, of the frames that the export's encoder gives.
    """

    def __init__(self, function: Callable[[str], Call], settings: Settings, vocabulary: int) -> None:
        size = settings.predictor_state_size
        first = function("predictor")(token=np.zeros(1, np.int32), state=np.zeros([1, size], np.float32))
        self.width: int = first["predicted"].shape[1]
        durations = {"duration_log_probs": len(settings.durations)} if settings.durations else {}
        predict = _in_graph(function("predictor"), {"predicted": self.width, "new_state": size}, settings.format)
        join = _in_graph(function("joiner"), {"log_probs": vocabulary, **durations}, settings.format)
        self.predictor, self.joiner = _Predictor(predict, size), _Joiner(join, settings, vocabulary)


class _Predictor:
    def __init__(self, predict: Callable[..., Tensors], state_size: int) -> None:
        self._predict, self._state_size = predict, state_size

    def initial_state(self, batch_size: tf.Tensor | int) -> tf.Tensor:
        return tf.zeros([batch_size, self._state_size])

    def __call__(self, tokens: tf.Tensor, state: tf.Tensor, context: Context) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = self._predict(token=tokens[:, 0], state=state)
        return outputs["predicted"][:, None], outputs["new_state"]


class _Joiner:
    """The export has projected both inputs. Its logits are the log-probabilities of tokens, and then of durations."""

    def __init__(self, join: Callable[..., Tensors], settings: Settings, vocabulary: int) -> None:
        self._join, self.vocabulary = join, vocabulary
        self.durations, self.zero_duration_blank = tuple(settings.durations), settings.zero_duration_blank

    def project_encoder(self, encoded: tf.Tensor) -> tf.Tensor:
        return encoded

    def project_predictor(self, predicted: tf.Tensor) -> tf.Tensor:
        return predicted

    def __call__(self, frames: tf.Tensor, histories: tf.Tensor) -> tf.Tensor:
        """From [B, K, J] frames, and [B, K, J] or [B, 1, J] histories, to [B, K, logits]."""
        pairs = frames, tf.broadcast_to(histories, tf.shape(frames))
        encoded, predicted = (tf.reshape(x, [-1, frames.shape[2]]) for x in pairs)
        logits = tf.concat(list(self._join(encoded=encoded, predicted=predicted).values()), 1)
        return tf.reshape(logits, [-1, frames.shape[1], logits.shape[1]])

    def log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        return logits[..., : self.vocabulary]

    def duration_log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        return logits[..., self.vocabulary :]


def _in_graph(call: Call, widths: Mapping[str, int], format: str) -> Callable[..., Tensors]:
    """Makes an op of a function with [N, ...] inputs, whose outputs are [N, width] for each of `widths`."""

    def ordered(**inputs: np.ndarray) -> list[np.ndarray]:
        outputs = call(**inputs)
        return [outputs[name] for name in widths]

    def op(**inputs: tf.Tensor) -> Tensors:
        if format == "saved_model":  # It joins the graph. Run from within an op, it could wait for that op's thread.
            outputs = ordered(**inputs)
        else:
            outputs = tf.numpy_function(
                lambda *arrays: ordered(**dict(zip(inputs, arrays, strict=True))),
                list(inputs.values()),
                [tf.float32] * len(widths),
            )
        rows = next(iter(inputs.values())).shape[0]
        return {name: tf.ensure_shape(x, [rows, widths[name]]) for name, x in zip(widths, outputs, strict=True)}

    return op
