"""The contract of an encoder."""

from collections.abc import Callable

import tensorflow as tf

from rnnt.models.base import Encoder, StreamingEncoder
from rnnt.structs import Context, Padded
from rnnt.testing.harness import Harness, checking, noise, require, require_close, with_nan_padding

_LONGEST = 40


def check_encoder(make: Callable[..., Encoder], input_width: int = 10) -> None:
    """Checks that an encoder keeps the contract of `Encoder`, and of `StreamingEncoder` if it is one.

    T input frames must give ceil(T / stride) output frames. Neither padding, even NaN, nor other rows of the batch may
    change a valid frame. Chunk by chunk, a streaming encoder must give what it gives for the whole utterance.

    Like every component, it must also trace with unknown shapes, give each trainable weight a gradient, restore from a
    checkpoint, work in mixed precision, and give the same results under XLA.

    Args:
        make: Builds a small encoder when called as `make(input_width=...)`.
        input_width: The last dimension of the [B, T, D] test features.

    Raises:
        AssertionError: With the first property that does not hold.
    """
    example = noise([37, 0, 18, 1], _LONGEST, input_width)
    harness = Harness(lambda: make(input_width=input_width), _encode, example)
    encoder = harness.layer
    every_length = noise(list(range(_LONGEST + 1)), _LONGEST + 3, input_width)
    with checking("an input of T frames gives ceil(T / stride) frames of its width"):
        encoded = encoder(every_length, Context())
        require_close(encoded.lengths, [-(-length // encoder.stride) for length in range(_LONGEST + 1)], 0)
        require_close(encoded.values.shape[1:], [-(-(_LONGEST + 3) // encoder.stride), encoder.width], 0)
    with checking("padding and batch mates change no valid frame"):
        together = harness.evaluate(with_nan_padding(every_length))
        for length in range(1, _LONGEST + 1):
            alone = harness.evaluate(Padded(every_length.values[length : length + 1, :length], tf.constant([length])))
            require_close(together[length, : alone.shape[1]], alone[0])
    harness.check_padding_in_training(with_nan_padding(example))
    with checking("filler rows and more padding change no valid frame in training"):
        _check_filler(encoder, example)
    if isinstance(encoder, StreamingEncoder):
        for chunk in (1, 3):
            with checking(f"steps over chunks of {chunk} give what the whole utterance gives"):
                _check_stream(encoder, chunk, input_width)
    harness.check_the_rest()


def _encode(encoder: Encoder, features: Padded, context: Context) -> tf.Tensor:
    return encoder(features, context).zeroed()


def _check_filler(encoder: Encoder, example: Padded) -> None:
    """Batch statistics must not count padding. Dropout would hide that, so an encoder with dropout is skipped."""
    tight, other_step = (_in_training(encoder, example, step) for step in (0, 1))
    if tf.reduce_all(tight == other_step):
        loose = Padded(tf.pad(example.values, [[0, 2], [0, 17], [0, 0]]), tf.pad(example.lengths, [[0, 2]]))
        require_close(_in_training(encoder, loose, 0)[: tight.shape[0], : tight.shape[1]], tight)


def _in_training(encoder: Encoder, features: Padded, step: int) -> tf.Tensor:
    return _encode(encoder, features, Context(training=True, step=step, chunk=2))


def _check_stream(encoder: StreamingEncoder, chunk: int, input_width: int) -> None:
    size, steps = chunk * encoder.stride, 24 // chunk
    features = with_nan_padding(noise([steps * size, steps * size - 1, size + 1, 0], steps * size, input_width))
    state, outputs, lengths = encoder.initial_state(4), [], 0
    step = tf.function(encoder.step, autograph=False)
    for start in range(0, steps * size, size):
        piece = Padded(features.values[:, start : start + size], tf.clip_by_value(features.lengths - start, 0, size))
        encoded, state = step(piece, state)
        outputs.append(encoded.zeroed())
        lengths += encoded.lengths
    whole = encoder(features, Context(chunk=chunk))
    require_close(lengths, whole.lengths, 0)
    require_close(tf.concat(outputs, axis=1), whole.zeroed())
    require(step.experimental_get_tracing_count() == 1, "the state changes its shape")
    require(all(part.shape[0] == 4 for part in tf.nest.flatten(state)), "the state is not batch-first")
