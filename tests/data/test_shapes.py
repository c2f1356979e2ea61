import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnt.data.shapes import Rounding, Shape, StaticShapes, rounded
from tools.benchmarks.input_pipeline import padding, read_lengths

RATE = 16000


@given(st.integers(0, 10**8))
def test_rounding_adds_an_eighth_at_most_and_is_final(length):
    assert length <= rounded(length) <= max(length * 1.125, length + 2048)
    assert rounded(rounded(length)) == rounded(length)


def test_half_a_minute_has_few_rounded_lengths():
    assert len({rounded(length) for length in range(0, 30 * RATE, 100)}) < 50


@given(st.integers(1, 40), st.integers(1, 20 * RATE), st.integers(1, 300))
def test_any_batch_fits_its_sizes_and_gets_few_filler_rows(rows, samples, labels):
    sizes = Rounding([Shape(20, 3.0, 16), Shape(6, 10.0, 64)]).sizes(rows, samples, labels, RATE)
    assert rows <= sizes[0] <= rows / 0.85 and samples <= sizes[1] and labels <= sizes[2]


@pytest.mark.parametrize("seed", range(3))
def test_no_other_ladder_pads_less(seed):
    seconds, budget = np.sort(np.random.default_rng(seed).uniform(1, 20, 12)).round(1), 60

    def area(edges):
        groups = [seconds[(seconds > low) & (seconds <= high)] for low, high in itertools.pairwise([0, *edges])]
        return sum(np.sum(1 / (budget // group)) * (budget // group[0]) * group[-1] for group in groups)

    ladder = StaticShapes(3).ladder(seconds, np.ones(12, int), [1], budget, 1)
    others = ([*pair, seconds[-1]] for pair in itertools.combinations(np.unique(seconds)[:-1], 2))
    assert area([shape.seconds for shape in ladder]) == pytest.approx(min(map(area, others)))


def test_an_epoch_of_librispeech_has_few_shapes_and_little_padding(real_data):
    found = padding(read_lengths(real_data / "librispeech/train-clean-5.lengths.jsonl"), str.split)
    assert found["shapes"] <= 40 and 0 < found["padding"] < 0.1 and 0 < found["static_padding"] < 0.15
