"""Beam search on a TDT model."""

import functools

import numpy as np

from rnnt.decoding import BeamSearch, HotwordScorer
from rnnt.decoding.decoder import unbatch
from rnnt.decoding.search import search_offline
from rnnt.models import LstmPredictor, TdtJoiner
from rnnt.ops.graph import compile_step
from tests.decoding import search_oracles as oracles
from tests.decoding.test_beam import FRAMES, assert_same_ranking


def searched(search, model):
    function = compile_step(functools.partial(search_offline, search, model), FRAMES)
    return lambda encoded: unbatch(function(encoded))


def ranking(hypotheses):
    return [(tuple(each.tokens), each.score) for each in hypotheses]


def test_a_wide_beam_ranks_as_exhaustive_search_does_with_a_bonus_and_a_scorer():
    scorer = HotwordScorer(["a"], oracles.characters("a"), str, 0.4)
    model = oracles.tiny_model(4, functools.partial(TdtJoiner, durations=(0, 1, 3)), blank_bias=2.5)
    model.joiner.to_logits.bias.assign_add([0, -20, 0, 0, -1, 1, 0])
    encoded = oracles.random_frames([4, 2, 0])
    found = searched(BeamSearch(64, nbest=6, max_symbols=4, token_bonus=0.2, scorers=[scorer]), model)(encoded)
    added = {text: oracles.running_scores(scorer, text)[-1] + 0.2 * len(text) for text in oracles.all_texts([2, 3], 4)}
    for row in range(2):
        lattice = oracles.TdtLattice(model, encoded, row)
        scores = {text: lattice.log_probability(text) + bonus for text, bonus in added.items()}
        assert_same_ranking(ranking(found[row]), oracles.best(scores, 6))
    assert (2, 3) in dict(ranking(found[0])) and ranking(found[2]) == [((), 0)]


def test_a_narrow_beam_prunes_as_the_plain_search_does_and_keeps_a_real_path():
    model = oracles.tiny_model(4, functools.partial(TdtJoiner, durations=(0, 1, 2, 4)), LstmPredictor, blank_bias=0)
    search, durations = searched(BeamSearch(4, max_symbols=2), model), set()
    for seed in range(2):
        encoded = oracles.random_frames([14, 1, 6], seed)
        for row, ranked in enumerate(search(encoded)):
            lattice = oracles.TdtLattice(model, encoded, row)
            assert_same_ranking(ranking(ranked), lattice.beam_search(4, 2))
            for tokens, frames, log_probs, lasting, _ in ranked:
                expected = [lattice.after(tuple(tokens[:u]))[frames[u], token] for u, token in enumerate(tokens)]
                np.testing.assert_allclose(log_probs, expected, atol=1e-5)
                assert all(np.add(frames, lasting)[:-1] <= frames[1:])
                durations.update(lasting)
    assert len(durations) > 1
