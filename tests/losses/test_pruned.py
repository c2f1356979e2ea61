import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from rnnt.losses import PrunedLoss, lattice_scores
from rnnt.losses.pruned import choose_band
from rnnt.structs import Context
from tests.losses.oracles import enumerate_alignments, log_softmax
from tests.losses.test_fused import COUNTS, FRAMES, Example, assert_all_close


@pytest.mark.parametrize("jit", [False, True])
def test_a_band_as_wide_as_the_labels_gives_the_exact_loss(jit):
    example = Example()
    expected = example.differentiate(example.unfused)
    example.spoil_padding()
    loss = PrunedLoss(6, 7, 9, band=5, simple_weight=0.0, warmup_steps=0, encoder_smoothing=0.1)
    pruned = tf.function(lambda: example.differentiate(example.through(loss)), jit_compile=jit, autograph=False)
    assert_all_close(pruned(), expected)


def test_a_narrow_band_sums_the_paths_inside_it():
    example, loss = Example(), PrunedLoss(6, 7, 9, band=2)
    lengths = tf.constant(FRAMES), tf.constant(COUNTS)
    cells = choose_band(lattice_scores(loss.simple_scores(*example.inputs()), *lengths).occupancy, *lengths, 2).numpy()
    log_probs = log_softmax(example.logits(tf.constant(example.encoded), tf.constant(example.predicted)))
    expected = [
        enumerate_alignments(log_probs[row, : FRAMES[row]], example.labels[row, : COUNTS[row]], cells=cells[row])
        for row in range(4)
    ]
    np.testing.assert_allclose(loss(*example.inputs(), example.joiner, Context())[1]["pruned"], expected, 1e-5)
    assert cells[0].sum() == 2 * FRAMES[0]


def test_simple_scores_mix_three_normalised_distributions():
    example, loss = Example(), PrunedLoss(6, 7, 9, predictor_smoothing=0.25, encoder_smoothing=0.1)
    acoustic = loss.from_encoder(tf.constant(example.encoded[0])).numpy()[:, None]
    textual = loss.from_predictor(tf.constant(example.predicted[0, :4])).numpy()[None]
    prior = np.log(np.exp(log_softmax(textual)).mean(axis=1, keepdims=True))
    mixed = 0.65 * log_softmax(acoustic + textual) + 0.25 * log_softmax(textual) + 0.1 * log_softmax(acoustic + prior)
    simple = loss(*example.inputs(), example.joiner, Context())[1]["simple"]
    np.testing.assert_allclose(simple[0], enumerate_alignments(mixed, example.labels[0, :3]), 1e-5)


@tf.function(autograph=False)
def loss_inside_band(occupancy, frames, labels):
    cells = choose_band(occupancy, frames, labels, 3)
    return lattice_scores(tf.where(cells[..., None], tf.zeros_like(occupancy), -np.inf), frames, labels).loss


@given(st.integers(0, 2**31))
def test_any_occupancy_leaves_a_path_even_with_two_frames_for_ten_labels(seed):
    rng = np.random.default_rng(seed)
    frames, labels = rng.integers(1, 13, 32, np.int32), rng.integers(0, 11, 32, np.int32)
    frames[0], labels[0] = 2, 10
    assert np.isfinite(loss_inside_band(rng.random((32, 12, 11, 2), "f") ** 8, frames, labels)).all()


def test_the_band_follows_a_sharp_alignment():
    arcs = np.full((1, 12, 9, 2), -20, "f")
    u = 0
    for t, emitted in enumerate([0, 0, 0, 2, 2, 1, 0, 0, 0, 0, 2, 1]):
        arcs[0, t, u : u + emitted, 1] = arcs[0, t, u + emitted, 0] = 0
        u += emitted
    lengths = tf.constant([12]), tf.constant([8])
    cells = choose_band(lattice_scores(arcs, *lengths).occupancy, *lengths, 3).numpy()
    assert cells[arcs.max(-1) == 0].all()


@pytest.mark.parametrize(("step", "pruned", "simple"), [(0, 0.1, 1.0), (50, 0.55, 0.75), (500, 1.0, 0.5)])
def test_the_warm_up_moves_weight_to_the_pruned_term(step, pruned, simple):
    example = Example()
    loss, terms = PrunedLoss(6, 7, 9, warmup_steps=100)(*example.inputs(), example.joiner, Context(step=step))
    np.testing.assert_allclose(loss, pruned * terms["pruned"] + simple * terms["simple"], 1e-6)
