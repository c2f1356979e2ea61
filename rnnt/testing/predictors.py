"""The contract of a predictor."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rnnt.models.base import Predictor
from rnnt.structs import Context, Padded
from rnnt.testing.harness import Harness, checking, require, require_close

_LONGEST = 40


def check_predictor(make: Callable[..., Predictor], vocabulary: int = 7) -> None:
    """Checks that a predictor keeps the contract of `Predictor`.

    [B, U] tokens must give [B, U, width] outputs and a batch-first state of fixed shape. Neither later tokens nor other
    rows of the batch may change an output. Token by token, it must give what it gives for the whole sequence.

    Like every component, it must also trace with unknown shapes, give each trainable weight a gradient, restore from a
    checkpoint, work in mixed precision, and give the same results under XLA.

    Args:
        make: Builds a small predictor when called as `make(vocabulary=...)`.
        vocabulary: The number of tokens, with the blank.

    Raises:
        AssertionError: With the first property that does not hold.
    """
    tokens = tf.constant(np.random.default_rng(0).integers(0, vocabulary, (3, _LONGEST), np.int32))
    example = Padded(tokens[:, :9], tf.constant([9, 1, 4]))
    harness = Harness(lambda: make(vocabulary=vocabulary), _predict, example)
    predictor = harness.layer
    whole, final = predictor(tokens, state := predictor.initial_state(3), Context())
    with checking("each token gives one output of its width, and the state is batch-first"):
        require_close(whole.shape, [3, _LONGEST, predictor.width], 0)
        require(all(part.shape[0] == 3 for part in tf.nest.flatten(state)), "a state's first axis is another")
    with checking("later tokens and batch mates change no output"):
        for length in range(1, _LONGEST + 1):
            require_close(harness.evaluate(Padded(tokens[1:2, :length], tf.constant([length])))[0], whole[1, :length])
    harness.check_padding_in_training(Padded(example.zeroed(), example.lengths))
    with checking("token by token it gives what the whole text gives"):
        step = tf.function(lambda token, state: predictor(token, state, Context()), autograph=False)
        for place in range(_LONGEST):
            output, state = step(tokens[:, place : place + 1], state)
            require_close(output[:, 0], whole[:, place])
        tf.nest.map_structure(require_close, state, final)
        require(step.experimental_get_tracing_count() == 1, "the state changes its shape")
    harness.check_the_rest()


def _predict(predictor: Predictor, tokens: Padded, context: Context) -> tf.Tensor:
    outputs, _ = predictor(tokens.values, predictor.initial_state(tf.shape(tokens.values)[0]), context)
    return Padded(outputs, tokens.lengths).zeroed()
