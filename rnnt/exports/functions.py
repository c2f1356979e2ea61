"""The functions of an export, which are the same in every format. docs/deploy.md lists their tensors."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rnnt.decoding import SearchResults
from rnnt.decoding.decoder import Decoder
from rnnt.errors import UserError
from rnnt.structs import Context, Padded, State

Tensors = dict[str, tf.Tensor]


class FlatState:
    """A nest of batch-first tensors as one [B, size] float32 tensor that starts as zeros: all that a caller keeps."""

    def __init__(self, initial: State) -> None:
        self._initial = initial
        self._parts = tf.nest.flatten(initial)
        if any(np.any(part) for part in self._parts):
            raise UserError("An export's state starts as zeros, but this model's does not. Change its initial_state.")
        self._sizes = [math.prod(part.shape[1:]) for part in self._parts]
        self.size = sum(self._sizes)

    def pack(self, state: State) -> tf.Tensor:
        parts = zip(tf.nest.flatten(state), self._sizes, strict=True)
        return tf.concat([tf.reshape(tf.cast(part, tf.float32), [-1, size]) for part, size in parts if size], axis=1)

    def unpack(self, flat: tf.Tensor) -> State:
        batch = flat.shape[0] or tf.shape(flat)[0]
        columns = zip(tf.split(flat, self._sizes, axis=1), self._parts, strict=True)
        parts = [tf.cast(tf.reshape(values, [batch, *like.shape[1:]]), like.dtype) for values, like in columns]
        return tf.nest.pack_sequence_as(self._initial, parts)


class Functions:
    """The functions that an export holds, before they are converted to a format.

    Args:
        decoder: Its chunk is that of `transcribe` and `encoder`.
        stream_chunk: The attention chunk of `stream`, in frames; None leaves that function out.
    """

    def __init__(self, decoder: Decoder, stream_chunk: int | None) -> None:
        self._decoder = decoder
        self._model = decoder.model
        self._stream_chunk = stream_chunk
        self.predictor_state = FlatState(decoder.model.predictor.initial_state(1))
        if stream_chunk is not None:
            self.stream_state = FlatState((decoder.model.initial_state(1), decoder.initial_search_state()))

    def trace(self) -> dict[str, tf.types.experimental.PolymorphicFunction]:
        """Returns each function by its name, traced for the model as it is now."""
        model = self._model
        spec = tf.TensorSpec
        joint_width = model.joiner.project_encoder(tf.zeros([1, model.encoder.width])).shape[1]
        audio = spec([None])
        joint = spec([None, joint_width])
        state = spec([None, self.predictor_state.size])
        functions = {
            "transcribe": traced(self.transcribe, audio=audio),
            "encoder": traced(self.encoder, audio=audio),
            "predictor": traced(self.predictor, token=spec([None], tf.int32), state=state),
            "joiner": traced(self.joiner, encoded=joint, predicted=joint),
        }
        if self._stream_chunk is not None:
            window = spec([model.chunk_samples(self._stream_chunk) + model.frontend.lookahead])
            length = spec([1], tf.int32)
            state = spec([1, self.stream_state.size])
            functions["stream"] = traced(self.stream, audio=window, length=length, state=state)
        return functions

    def transcribe(self, audio: tf.Tensor) -> Tensors:
        _, results = self._decoder.decode(_batch_of_one(audio))
        return self._labels(results)

    def encoder(self, audio: tf.Tensor) -> Tensors:
        return {"encoded": self._project(self._decoder.encode(_batch_of_one(audio)))}

    def predictor(self, token: tf.Tensor, state: tf.Tensor) -> Tensors:
        outputs, after = self._model.predictor(token[:, None], self.predictor_state.unpack(state), Context())
        predicted = self._model.joiner.project_predictor(outputs[:, 0])
        return {"predicted": predicted, "new_state": self.predictor_state.pack(after)}

    def joiner(self, encoded: tf.Tensor, predicted: tf.Tensor) -> Tensors:
        joiner = self._model.joiner
        logits = joiner(encoded, predicted)
        durations = {"duration_log_probs": joiner.duration_log_probs(logits)} if joiner.durations else {}
        return {"log_probs": joiner.log_probs(logits), **durations}

    def stream(self, audio: tf.Tensor, length: tf.Tensor, state: tf.Tensor) -> Tensors:
        encoder_state, search_state = self.stream_state.unpack(state)
        encoded, encoder_state = self._model.encode_chunk(Padded(audio[None], length), encoder_state)
        (final,), search_state = self._decoder.search_chunk(encoded, search_state)
        frames = self._project(Padded(encoded.zeroed(), length))
        return {
            **self._labels(final),
            "encoded": frames,
            "new_state": tf.reshape(self.stream_state.pack((encoder_state, search_state)), state.shape),
            "valid_frames": encoded.lengths,
        }

    def _project(self, encoded: Padded) -> tf.Tensor:
        return self._model.joiner.project_encoder(encoded.values[0])

    def _labels(self, results: SearchResults) -> Tensors:
        """The search's outputs, with their padding, since TFLite cannot return an empty tensor."""
        names = ["tokens", "frames", "log_probs"]
        if self._model.joiner.durations:
            names.append("durations")
        return {name: tf.reshape(getattr(results, name), [-1]) for name in names}


def traced(function: Callable[..., Tensors], **inputs: tf.TensorSpec) -> tf.types.experimental.PolymorphicFunction:
    """Traces a function of named tensors."""
    signature = [tf.TensorSpec.from_spec(spec, name) for name, spec in inputs.items()]
    compiled = tf.function(function, input_signature=signature, autograph=False)
    compiled.get_concrete_function()
    return compiled


def _batch_of_one(audio: tf.Tensor) -> Padded:
    return Padded(audio[None], tf.shape(audio))
