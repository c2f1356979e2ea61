"""The contract of a search."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rnnt.decoding.decoder import Hypothesis, unbatch
from rnnt.decoding.search import Search, SearchResults, search_offline
from rnnt.features import LogMel
from rnnt.models import AdditiveJoiner, Encoder, Joiner, LstmPredictor, Transducer
from rnnt.module import building
from rnnt.structs import BLANK, Padded, State
from rnnt.testing.harness import checking, noise, relaxed, require, require_close, with_nan_padding

_WIDTH, _LENGTHS = 8, [23, 0, 1, 12, 17]


def check_search(
    make: Callable[[], Search],
    joiner: Callable[..., Joiner] = AdditiveJoiner,
    vocabulary: int = 6,
    chunked: bool = True,
) -> None:
    """Checks a search on a small random model: its results' form, padding, batch mates, and chunks.

    Args:
        make: Builds the search from no arguments.
        joiner: Builds the model's joiner from `encoder_width`, `predictor_width` and `vocabulary`.
        vocabulary: The model's number of tokens with the blank, if the search has a scorer that needs a certain one.
        chunked: Whether frames may be divided among several calls of `advance`.

    Raises:
        AssertionError: Naming the part of the contract that does not hold.
    """
    model, search = _random_model(joiner, vocabulary), make()
    encoded = noise(_LENGTHS, max(_LENGTHS), _WIDTH)
    with checking("it can be traced once for all shapes"):
        function = tf.function(functools.partial(search_offline, search, model), autograph=False)
        offline = function.get_concrete_function(relaxed(encoded))
    with checking("its results are well formed"):
        results = offline(encoded)
        _check_form(results, model)
        expected = unbatch(results)
        require(any(ranked[0].tokens for ranked in expected), "it finds no label in any utterance")
    with checking("an utterance without frames gives no labels"):
        require(not expected[_LENGTHS.index(0)][0].tokens, "it has some")
        empty = offline(Padded(encoded.values[:2, :1], tf.zeros([2], tf.int32)))
        require(not np.any(empty.lengths), "a batch of such utterances has some")
    with checking("padding and batch mates change no result"):
        longer = Padded(tf.pad(encoded.values, [[0, 0], [0, 5], [0, 0]]), encoded.lengths)
        _require_same(unbatch(offline(with_nan_padding(longer))), expected)
        for row, length in enumerate(_LENGTHS):
            alone = Padded(encoded.values[row : row + 1, : max(length, 1)], tf.constant([length]))
            _require_same(unbatch(offline(alone)), expected[row : row + 1])
    if chunked:
        with checking("chunks give what the whole utterance gives"):
            _check_chunks(search, model, with_nan_padding(encoded), offline)


def _random_model(joiner: Callable[..., Joiner], vocabulary: int) -> Transducer:
    """Its labels depend on the frame and on the history, and the blank wins on some frames."""
    with building("float32", 1):
        model = Transducer(
            vocabulary,
            frontend=LogMel,
            encoder=lambda input_width: Encoder("encoder", _WIDTH, stride=1),
            predictor=lambda vocabulary: LstmPredictor(vocabulary, _WIDTH, _WIDTH),
            joiner=joiner,
        )
        frames = model.joiner.project_encoder(tf.zeros([1, _WIDTH]))  # Stock Keras layers are built by a call.
        model.joiner(frames, model.joiner.project_predictor(tf.zeros([1, model.predictor.width])))
    random = np.random.default_rng(0)
    for weight in model.predictor.trainable_variables + model.joiner.trainable_variables:
        weight.assign(random.normal(0, 2 / math.sqrt(weight.shape[0]), weight.shape) * (len(weight.shape) > 1))
    return model


def _check_form(results: SearchResults, model: Transducer) -> None:
    tokens, lengths, frames, log_probs, durations, scores = map(np.asarray, results)
    require(tokens.ndim == 3 and len(tokens) == len(_LENGTHS), f"the tokens have the shape {tokens.shape}")
    require(frames.shape == log_probs.shape == durations.shape == tokens.shape, "the labels' fields differ in shape")
    require(lengths.shape == scores.shape == tokens.shape[:2], "the lengths or the scores are not [B, N]")
    is_label = np.arange(tokens.shape[2]) < lengths[..., None]
    require(np.array_equal(tokens != BLANK, is_label), "the tokens are not labels up to the length and blanks after it")
    require(np.all(scores[:, :-1] >= scores[:, 1:]), "the best hypothesis does not come first")
    for length, ranked in zip(_LENGTHS, unbatch(results), strict=True):
        for each in ranked:
            require(each.frames == sorted(each.frames), "frames go backwards")
            require(all(0 <= frame < length for frame in each.frames), "a label lies outside its utterance's frames")
            require(all(log_prob <= 0 for log_prob in each.log_probs), "a log-probability is above 0, or NaN")
            require(set(each.durations) <= {0, *model.joiner.durations}, "a duration is not one of the joiner's")


def _check_chunks(search: Search, model: Transducer, encoded: Padded, offline: Callable) -> None:
    """After every chunk, against an utterance that ends there. Rows take chunks of different sizes, some empty."""
    advance = tf.function(functools.partial(search.advance, model), autograph=False)
    state, seen = search.initial_state(model, len(_LENGTHS)), np.zeros(len(_LENGTHS), np.int32)
    sizes, later = itertools.cycle([[3, 1, 0, 1, 4], [1, 2, 2, 0, 4], [0, 4, 1, 3, 4], [4, 1, 1, 2, 1]]), None
    while (seen < _LENGTHS).any():
        lengths = np.minimum(next(sizes), _LENGTHS - seen).astype(np.int32)
        steps = np.minimum(seen[:, None] + np.arange(4), max(_LENGTHS) - 1)
        chunk = with_nan_padding(Padded(tf.gather(encoded.values, steps, batch_dims=1), tf.constant(lengths)))
        if later is None:  # The initial state may have a form of its own. All later ones share a trace.
            traced = advance.get_concrete_function(relaxed(chunk), state)
            state = traced(chunk, state)
            later = advance.get_concrete_function(relaxed(chunk), _signature(traced.structured_outputs))
        else:
            state = later(chunk, state)
        seen = seen + lengths
        _require_same(unbatch(search.results(state)), unbatch(offline(Padded(encoded.values, tf.constant(seen)))))


def _signature(traced_state: State) -> State:
    """The signature of a state: only those sizes are fixed that were known while tracing."""
    return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), traced_state)


def _require_same(actual: list[list[Hypothesis]], expected: list[list[Hypothesis]]) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        require(len(ours) == len(theirs), f"there are {len(ours)} hypotheses, and should be {len(theirs)}")
        for one, other in zip(ours, theirs, strict=True):
            for name in ("tokens", "frames", "durations"):
                found, wanted = getattr(one, name), getattr(other, name)
                require(found == wanted, f"the {name} are {found}, and should be {wanted}")
            require_close([one.score, *one.log_probs], [other.score, *other.log_probs])
