import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnt.config.bindings import Config
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.plan import BatchPlan
from rnnt.data.shapes import Rounding, Shape, StaticShapes, rounded

RATE = 16000


def words(text):
    return text.split()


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
    rows = map(json.loads, (real_data / "librispeech/train-clean-5.lengths.jsonl").read_text().splitlines())
    corpus = Corpus(Utterance("", "", row["duration"], row["text"]) for row in rows)
    plan, labels = BatchPlan(300, (0.9, 1.0, 1.1)), np.array([len(words(text)) for text in corpus.texts()])
    updates = [
        (corpus.durations[each.indices] / each.speeds, labels[each.indices]) for each in plan.epoch(corpus, 0, 0)
    ]
    audio = sum(seconds.sum() for seconds, _ in updates)

    rounding = Rounding.of(corpus, words, plan.speeds, plan.seconds, 1)
    sizes = [rounding.sizes(len(s), round(s.max() * RATE), int(counts.max()), RATE) for s, counts in updates]
    assert len(set(sizes)) <= 40 and audio * RATE / sum(rows * samples for rows, samples, _ in sizes) > 0.9

    static = StaticShapes(Config(["base.gin"]).value("StaticShapes.count"))
    ladder = static.ladder(corpus.durations, labels, plan.speeds, plan.seconds, 1)
    shapes = [next(shape for shape in ladder if seconds.max() <= shape.seconds) for seconds, _ in updates]
    assert audio / sum(shape.rows * (shape.seconds + 0.25) for shape in shapes) > 0.85
