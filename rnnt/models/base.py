"""The three parts of a transducer, as interfaces."""

import tensorflow as tf

from rnnt.module import Module
from rnnt.structs import BLANK, Context, Padded, State


class Encoder(Module):
    """Features to encoder frames. A subclass's constructor takes `input_width`, which the model supplies.

    Attributes:
        width: The width of an output frame.
        stride: Input frames per output frame. An input of T frames gives ceil(T / stride).
    """

    def __init__(self, name: str, width: int, stride: int) -> None:
        super().__init__(name)
        self.width = width
        self.stride = stride

    def call(self, features: Padded, context: Context) -> Padded:
        """[B, T, input_width] to [B, ceil(T / stride), width]."""
        raise NotImplementedError


class StreamingEncoder(Encoder):
    """An encoder that needs no input beyond the chunk that it is working on, so it has nothing to flush.

    Steps over the chunks of an utterance give what `call` gives with that `Context.chunk`.

    Attributes:
        default_chunk: The output frames of one step, where the user names no latency.
    """

    default_chunk = 1

    def initial_state(self, batch_size: tf.Tensor | int) -> State:
        """Its shapes never change, and do not depend on the chunk."""
        raise NotImplementedError

    def step(self, features: Padded, state: State) -> tuple[Padded, State]:
        """[B, chunk * stride, input_width] to [B, chunk, width]. A row shorter than that has come to its end."""
        raise NotImplementedError


class Predictor(Module):
    """Tokens so far to a summary of them. A subclass's constructor takes `vocabulary`, which the model supplies."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__(name)
        self.width = width

    def initial_state(self, batch_size: tf.Tensor | int) -> State:
        raise NotImplementedError

    def call(self, tokens: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        """[B, U] tokens to [B, U, width] outputs and the state after them. Search calls it with U = 1."""
        raise NotImplementedError


class Joiner(Module):
    """Scores what may follow a frame and a token history. It says what its logits mean, for losses and search alike.

    A subclass's constructor takes `encoder_width`, `predictor_width` and `vocabulary`, which the model supplies.

    Attributes:
        moves: For each kind of arc in the lattice, how many (frames, labels) it advances.
        durations: The numbers of frames that a token may take, if the joiner predicts that.
        zero_duration_blank: What greedy search does when the likeliest token is the blank and the likeliest duration
            is 0. If true it advances one frame, as NVIDIA's models expect; if false, by the likeliest other duration.
    """

    moves: tuple[tuple[int, int], ...] = ((1, 0), (0, 1))
    durations: tuple[int, ...] = ()
    zero_duration_blank: bool = False

    def __init__(self, name: str, vocabulary: int) -> None:
        super().__init__(name)
        self.vocabulary = vocabulary

    def project_encoder(self, encoded: tf.Tensor) -> tf.Tensor:
        """[..., encoder_width] to [..., J]."""
        raise NotImplementedError

    def project_predictor(self, predicted: tf.Tensor) -> tf.Tensor:
        """[..., predictor_width] to [..., J]."""
        raise NotImplementedError

    def call(self, frames: tf.Tensor, histories: tf.Tensor, keys: tf.Tensor | None = None) -> tf.Tensor:
        """Two projections that broadcast against each other, to float32 logits.

        In training the inputs are [N, J] and come with [N] `keys`. Dropout must follow from those alone,
        because the fused losses compute a cell twice.
        """
        raise NotImplementedError

    def log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        """[..., V] the log-probability of each token, the blank included. Override it together with `arc_scores`."""
        return tf.nn.log_softmax(logits)

    def duration_log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        """[..., durations] the log-probability of each of `durations`, where there are any."""
        raise NotImplementedError

    def arc_scores(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """[N, K] the log-probability of each of `moves`, for N cells whose next labels are [N] `labels`."""
        tokens = tf.stack([tf.fill(tf.shape(labels), BLANK), labels], axis=1)
        return tf.gather(logits, tokens, batch_dims=1) - tf.reduce_logsumexp(logits, axis=1, keepdims=True)
