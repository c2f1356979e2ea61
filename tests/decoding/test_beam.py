import itertools

import numpy as np
import pytest
import tensorflow as tf

from rnnt.decoding import BeamSearch, GreedySearch, HotwordScorer, NgramScorer
from rnnt.decoding.arpa import arpa_lines, estimate
from rnnt.decoding.chunker import batch_spec
from rnnt.decoding.decoder import Hypothesis, unbatch
from rnnt.decoding.search import search_offline
from rnnt.models import AdditiveJoiner, HatJoiner, LstmPredictor, StatelessPredictor
from rnnt.ops.graph import compile_step
from rnnt.structs import Padded
from tests.decoding import search_oracles as oracles

LENGTHS = [9, 0, 1, 6]
FRAMES = Padded(tf.TensorSpec([None, None, oracles.WIDTH]), tf.TensorSpec([None], tf.int32))


def compiled(search, model):
    def ranked(encoded):
        results = search_offline(search, model, encoded)
        return results, results.scores

    return tf.function(ranked, input_signature=[FRAMES], autograph=False)


def listed(ranked, row):
    """The (text, score) of each filled place."""
    found, scores = tf.nest.map_structure(lambda x: x.numpy()[row], ranked)
    texts = [tuple(tokens[:length].tolist()) for tokens, length in zip(found.tokens, found.lengths, strict=True)]
    return [(text, score) for text, score in zip(texts, scores, strict=True) if score > -np.inf]


def assert_same_ranking(actual, expected):
    assert [text for text, _ in actual] == [text for text, _ in expected]
    np.testing.assert_allclose([score for _, score in actual], [score for _, score in expected], atol=1e-4)


@pytest.mark.parametrize(("joiner", "predictor"), [(AdditiveJoiner, LstmPredictor), (HatJoiner, StatelessPredictor)])
def test_a_wide_beam_ranks_as_exhaustive_search_does(joiner, predictor):
    model, encoded = oracles.tiny_model(3, joiner, predictor, blank_bias=4), oracles.random_frames([4, 3])
    ranked = compiled(BeamSearch(256, nbest=6), model)(encoded)
    for row in range(2):
        lattice = oracles.Lattice(model, encoded, row)
        scores = {text: lattice.log_probability(text) for text in oracles.all_texts([1, 2], 6)}
        expected = oracles.best(scores, 6)
        assert 1 - np.exp(list(scores.values())).sum() < np.exp(expected[-1][1]), "a longer text could be among them"
        assert_same_ranking(listed(ranked, row), expected)


def test_a_wide_beam_ranks_by_the_sum_of_model_bonus_and_scorers(tmp_path):
    tokenizer = oracles.characters("a")
    sections = estimate([list("▁a▁aa"), list("▁a"), list("▁aaa")], 3, tokenizer.pieces[1:])
    (tmp_path / "lm.arpa").write_text("".join(arpa_lines(sections)))
    table = {ngram: weights for section in sections for ngram, weights in section.items()}
    scorers = NgramScorer(str(tmp_path / "lm.arpa"), tokenizer.pieces, 0.7), HotwordScorer(["a"], tokenizer, str, 0.4)
    model, encoded = oracles.tiny_model(4, blank_bias=2.5), oracles.random_frames([3, 0])
    ranked = compiled(BeamSearch(256, nbest=5, token_bonus=0.2, scorers=scorers), model)(encoded)

    def added(text):
        pieces = [tokenizer.pieces[token] for token in text]
        hits = [word for word, _ in itertools.groupby("".join(pieces).split("▁")[1:])].count("a")
        return 0.7 * oracles.sentence_log_probability(table, pieces) + 0.4 * 2 * hits + 0.2 * len(text)

    lattice = oracles.Lattice(model, encoded, 0)
    scores = {text: lattice.log_probability(text) + added(text) for text in oracles.all_texts([1, 2, 3], 4)}
    assert_same_ranking(listed(ranked, 0), oracles.best(scores, 5))
    assert (2, 3) in dict(listed(ranked, 0))
    assert_same_ranking(listed(ranked, 1), [((), added(()))])


@pytest.mark.parametrize("size", [2, 5])
def test_a_narrow_beam_prunes_as_the_plain_search_does_alone_and_in_a_batch(size):
    model = oracles.tiny_model(4, predictor=LstmPredictor)
    search = compiled(BeamSearch(size, max_symbols=2), model)
    for seed in range(3):
        encoded = oracles.random_frames(LENGTHS, seed)
        together = search(encoded)
        for row, length in enumerate(LENGTHS):
            alone = search(Padded(encoded.values[row : row + 1, :length], tf.constant([length])))
            expected = oracles.Lattice(model, encoded, row).beam_search(size, 2) if length else [((), 0.0)]
            assert_same_ranking(listed(together, row), expected)
            assert_same_ranking(listed(alone, 0), expected)


def test_each_token_comes_with_its_frame_and_its_probability_there():
    model, encoded = oracles.tiny_model(4), oracles.random_frames([9])
    found = tf.nest.map_structure(lambda x: x.numpy()[0], compiled(BeamSearch(5), model)(encoded)[0])
    lattice = oracles.Lattice(model, encoded, 0)
    assert found.lengths.min() > 1
    for tokens, length, frames, log_probs in zip(*found[:4], strict=True):
        text = tuple(tokens[:length].tolist())
        assert not tokens[length:].any() and (np.diff(frames[:length]) >= 0).all()
        expected = [lattice.after(text[:u])[frames[u], text[u]] for u in range(length)]
        np.testing.assert_allclose(log_probs[:length], expected, atol=1e-5)


@pytest.mark.parametrize(("blank_bias", "jit"), [(0.5, False), (0.5, True), (-99, False)])
def test_a_beam_of_one_is_greedy(blank_bias, jit):
    model, encoded = oracles.tiny_model(6, blank_bias=blank_bias), oracles.random_frames(LENGTHS)
    ours = tf.function(lambda x: BeamSearch(1, max_symbols=3)(model, x), jit_compile=jit, autograph=False)(encoded)
    greedy = GreedySearch(max_symbols=3)(model, encoded)
    assert ours.lengths.numpy().tolist() == greedy.lengths.numpy().tolist() and greedy.lengths[0] > 2
    for name in ("tokens", "frames", "log_probs"):
        a, b = (Padded(getattr(found, name), found.lengths).zeroed() for found in (ours, greedy))
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_search_ends_when_the_blank_is_never_likely_or_the_model_is_broken():
    model, encoded = oracles.tiny_model(6, blank_bias=-99), oracles.random_frames(LENGTHS)
    search = compiled(BeamSearch(4, max_symbols=2), model)
    found, scores = search(encoded)
    assert np.isfinite(scores[0]).all()
    for frames, length in zip(found.frames[0].numpy(), found.lengths[0].numpy(), strict=True):
        assert np.bincount(frames[:length]).max() == 2
    model.joiner.to_logits.bias.assign([np.nan] * 6)
    assert not search(encoded)[0].lengths.numpy().any()


def test_flushing_keeps_the_state_small_and_loses_no_label():
    model, encoded = oracles.tiny_model(4), oracles.random_frames([60])

    def streamed(search):
        def step(chunk, state):
            final, state = search.flush(state)
            return final, search.advance(model, chunk, state)

        state, found, held = search.initial_state(model, 1), Hypothesis([], [], [], []), []
        step = compile_step(step, FRAMES, batch_spec(state))
        for start in range(0, 60, 4):
            final, state = step(Padded(encoded.values[:, start : start + 4], tf.constant([4])), state)
            final, rest = (unbatch(each)[0][0] for each in (final, search.results(state)))
            final, rest = (each._replace(frames=[start + frame for frame in each.frames]) for each in (final, rest))
            found, held = found.then(final), [*held, start - min(rest.frames, default=start)]
        return found.then(rest), max(held)

    patient = BeamSearch(max_symbols=2)
    (whole, *_), (found, longest_wait) = unbatch(search_offline(patient, model, encoded))[0], streamed(patient)
    assert found[:2] == whole[:2] and found.score == pytest.approx(whole.score, abs=1e-3) and longest_wait > 12
    hasty, longest_wait = streamed(BeamSearch(max_symbols=2, settle_frames=6))
    lattice, text = oracles.Lattice(model, encoded, 0), tuple(hasty.tokens)
    expected = [lattice.after(text[:u])[frame, text[u]] for u, frame in enumerate(hasty.frames)]
    np.testing.assert_allclose(hasty.log_probs, expected, atol=1e-5)
    assert longest_wait <= 6 and len(text) > len(whole.tokens) / 2
