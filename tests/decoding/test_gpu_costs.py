"""What the searches' loops would cost a GPU."""

import functools

import pytest
import tensorflow as tf

from rnnt.decoding import BeamSearch, GreedySearch, HotwordScorer, NgramScorer
from rnnt.decoding.arpa import arpa_lines, estimate
from rnnt.decoding.decoder import unbatch
from rnnt.decoding.search import search_offline
from rnnt.models import HatJoiner, LstmPredictor, StatelessPredictor, TdtJoiner
from rnnt.ops.graph import compile_step
from tests.decoding import search_oracles as oracles
from tests.decoding.test_beam import FRAMES
from tools.gpu_counts import kernels
from tools.gpu_counts.counting import count, simulated_gpu

pytestmark = pytest.mark.skipif(not kernels.has_gpu_kernels(), reason="this TensorFlow registers no GPU kernels")
OUTSIDE_THE_LOOP = 8  # Its first test, and bringing the results to the host.


@pytest.mark.parametrize(("joiner", "predictor"), [(HatJoiner, StatelessPredictor), (TdtJoiner, LstmPredictor)])
@pytest.mark.parametrize("kind", [GreedySearch, BeamSearch])
def test_a_search_with_scorers_stays_on_the_gpu_and_waits_once_a_turn(kind, joiner, predictor, tmp_path):
    tokenizer = oracles.characters("ab")
    (tmp_path / "lm").write_text("".join(arpa_lines(estimate([list("▁ab▁aa"), list("▁b")], 3, tokenizer.pieces[1:]))))
    with simulated_gpu():
        scorers = NgramScorer(str(tmp_path / "lm"), tokenizer.pieces, 0.1), HotwordScorer(["ab"], tokenizer, str)
        model = oracles.tiny_model(tokenizer.size, joiner, predictor, blank_bias=-2)
        search = compile_step(functools.partial(search_offline, kind(max_symbols=2, scorers=scorers), model), FRAMES)
        encoded = tf.nest.map_structure(tf.identity, oracles.random_frames([20, 0, 7]))
        counts = count(lambda: search(encoded))
        assert unbatch(search(encoded))[0][0].tokens
    # Reading a beam's hypotheses back is a loop too, as is the one round greedy search. Neither may wait at all.
    turns = sum(times for loop, times in counts.turns.items() if "search" in loop)
    assert not counts.no_kernel
    assert OUTSIDE_THE_LOOP < turns <= counts.waits.total() <= turns + OUTSIDE_THE_LOOP, (counts.waits, counts.turns)
