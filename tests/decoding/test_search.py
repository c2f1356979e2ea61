"""The contract of `Search`, and the other forms in which a search may be given."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from rnnt import decoding
from rnnt.data.loader import pad
from rnnt.decoding import BeamSearch, GreedySearch, HotwordScorer, Hypotheses, Search, SearchResults
from rnnt.decoding.decoder import as_search, unbatch
from rnnt.decoding.search import search_offline
from rnnt.losses import ExactLoss
from rnnt.models import AdditiveJoiner, TdtJoiner
from rnnt.runners import EvalRunner
from rnnt.structs import Batch, Padded
from rnnt.testing.components import check_search
from tests.decoding import search_oracles as oracles


def beam_with_hotwords():
    return BeamSearch(3, max_symbols=2, scorers=[HotwordScorer(["ab", "c"], oracles.characters("abc"), str, 0.5)])


SHIPPED = {
    "greedy": (lambda: GreedySearch(2, 3), AdditiveJoiner),
    "greedy on TDT": (lambda: GreedySearch(2, scorers=beam_with_hotwords().scorers), TdtJoiner),
    "beam on TDT": (beam_with_hotwords, TdtJoiner),
    "beam": (beam_with_hotwords, AdditiveJoiner),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_search_keeps_the_contract(name):
    make, joiner = SHIPPED[name]
    check_search(make, functools.partial(joiner, width=8))


def test_no_shipped_search_is_left_out():
    exported = (getattr(decoding, name) for name in decoding.__all__)
    assert {each for each in exported if Search in each.__mro__[1:]} == {type(make()) for make, _ in SHIPPED.values()}


class Forgetful(GreedySearch):
    def resume(self, model, encoded, state):
        return super().resume(model, encoded, state._replace(token=0 * state.token))


class Nosy(GreedySearch):
    def advance(self, model, encoded, state):
        return super().advance(model, Padded(encoded.values + encoded.values[:1, :1], encoded.lengths), state)


class Overrunning(GreedySearch):
    def advance(self, model, encoded, state):
        return super().advance(model, Padded(encoded.values, encoded.lengths * 0 + tf.shape(encoded.values)[1]), state)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [(Forgetful, "chunks give what"), (Nosy, "batch mates change no"), (Overrunning, "outside its utterance")],
)
def test_the_check_catches_a_planted_fault(faulty, message):
    with pytest.raises(AssertionError, match=message):
        check_search(lambda: faulty(2), functools.partial(AdditiveJoiner, width=8))


def marked(shape, token):
    """A hypothesis of one given token in every place of `shape`."""
    ones = tf.ones(shape, tf.int32)
    return Hypotheses(token * ones[..., None], ones, 0 * ones[..., None], tf.zeros_like(ones, tf.float32)[..., None])


def plain_function(model, encoded):
    return marked(tf.shape(encoded.lengths), 1)


class OwnCall(GreedySearch):
    def __call__(self, model, encoded):
        return marked(tf.shape(encoded.lengths), 2)


class OwnResume(GreedySearch):
    def initial_state(self, model, batch_size):
        return {"token": 3}

    def resume(self, model, encoded, state):
        return marked(tf.shape(encoded.lengths), state["token"]), state


class OwnRanked(BeamSearch):
    def ranked(self, model, encoded):
        return marked([2, 2], 4), tf.constant([[-1.0, -2.0]] * 2)


class OwnSearch(Search):
    def initial_state(self, model, batch_size):
        return ()

    def advance(self, model, encoded, state):
        return encoded.lengths

    def results(self, state):
        return SearchResults.of(marked(tf.shape(state), 5))


@pytest.mark.parametrize("nbest", [False, True])
@pytest.mark.parametrize(
    ("search", "token"), [(plain_function, 1), (OwnCall(), 2), (OwnResume(), 3), (OwnRanked(), 4), (OwnSearch(), 5)]
)
def test_every_form_of_a_search_is_the_one_that_runs(search, token, nbest):
    encoded = oracles.random_frames([3, 2])
    ranked = unbatch(search_offline(as_search(search, nbest), None, encoded))
    assert [each.tokens for each in ranked[1]] == [[token]] * (2 if nbest and token == 4 else 1)
    assert Hypotheses._fields == ("tokens", "lengths", "frames", "log_probs")
    assert search(None, encoded).tokens.numpy().tolist() == [[token]] * 2


def test_evaluation_takes_a_plain_function_and_decodes_no_batch_twice():
    frames_seen = []

    def search(model, encoded):
        with tf.control_dependencies([tf.py_function(lambda x: frames_seen.append(int(x[0])), [encoded.lengths], [])]):
            return plain_function(model, encoded._replace(lengths=tf.identity(encoded.lengths)))

    runner = EvalRunner(oracles.tiny_model(4), ExactLoss(), search, nbest=True)
    batch = Batch(pad([np.ones(32000)], np.float32), pad([[1, 2]], np.int32), np.ones(1, "f"), np.zeros(1, "i"))
    (((loss, tokens, nbest),),) = runner.step([batch])
    assert loss > 0 and (tokens, nbest, runner.traces, runner.samples) == ([1], [], 1, 32000)
    assert sum(frames_seen[:-1]) < frames_seen[-1] / 4
