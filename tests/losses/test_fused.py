import keras
import numpy as np
import pytest
import tensorflow as tf

from rnnt.losses import ExactLoss, joint_scores, lattice_scores
from rnnt.losses.fused import cells_that_matter
from rnnt.models import AdditiveJoiner
from rnnt.structs import Context, Padded
from tests.losses.oracles import autodiff_loss

FRAMES, COUNTS = [5, 4, 1, 2], [3, 0, 2, 4]
UPSTREAM = tf.constant([0.7, -1.3, 2.0, 0.4])


class Example:
    def __init__(self, dropout=0.0):
        keras.utils.set_random_seed(0)
        rng = np.random.default_rng(0)
        self.joiner = AdditiveJoiner(6, 7, vocabulary=9, width=11, dropout=dropout)
        self.encoded = rng.normal(size=(4, 5, 6)).astype("f")
        self.predicted = rng.normal(size=(4, 5, 7)).astype("f")
        self.labels = rng.integers(1, 9, (4, 4), dtype=np.int32)

    def inputs(self, encoded=None, predicted=None):
        return (
            Padded(tf.constant(self.encoded) if encoded is None else encoded, tf.constant(FRAMES)),
            tf.constant(self.predicted) if predicted is None else predicted,
            Padded(tf.constant(self.labels), tf.constant(COUNTS)),
        )

    def logits(self, encoded, predicted):
        frames, histories = self.joiner.project_encoder(encoded), self.joiner.project_predictor(predicted)
        return self.joiner(frames[:, :, None], histories[:, None])

    def unfused(self, encoded, predicted):
        return autodiff_loss(self.logits(encoded, predicted), self.labels, FRAMES, COUNTS)

    def through(self, loss, training=False):
        return lambda *outputs: loss(*self.inputs(*outputs), self.joiner, Context(training))[0]

    def differentiate(self, function):
        outputs = [tf.constant(self.encoded), tf.constant(self.predicted)]
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            loss = function(*outputs)
        return [loss, *tape.gradient(loss, [*outputs, *(w.value for w in self.joiner.weights)], UPSTREAM)]

    def spoil_padding(self):
        for row, (frames, count) in enumerate(zip(FRAMES, COUNTS, strict=True)):
            self.encoded[row, frames:] = self.predicted[row, count + 1 :] = np.nan
            self.labels[row, count:] = 999


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(("block_size", "mode"), [(7, "eager"), (1, "graph"), (None, "graph"), (7, "xla")])
def test_loss_and_gradients_equal_unfused_autodiff_whatever_is_in_the_padding(block_size, mode):
    example = Example()
    expected = example.differentiate(example.unfused)
    example.spoil_padding()

    def fused():
        return example.differentiate(example.through(ExactLoss(block_size)))

    assert_all_close(
        fused() if mode == "eager" else tf.function(fused, jit_compile=mode == "xla", autograph=False)(), expected
    )


def test_a_lattice_whose_logits_are_too_many_to_keep_has_the_same_gradients(monkeypatch):
    monkeypatch.setattr("rnnt.losses.fused._KEPT_LOGITS", 100)
    case = Example()
    assert_all_close(case.differentiate(case.through(ExactLoss(7))), case.differentiate(case.unfused))


def test_the_backward_pass_sees_the_forward_passs_dropout():
    example = Example(dropout=0.5)
    function = example.through(ExactLoss(block_size=7), training=True)
    loss, gradient, *_ = example.differentiate(function)
    direction = np.random.default_rng(1).normal(size=example.encoded.shape).astype("f")
    above, below = (function(tf.constant(example.encoded + step * direction), None) for step in (1e-2, -1e-2))
    np.testing.assert_allclose(np.sum(gradient * direction), np.sum(UPSTREAM * (above - below)) / 2e-2, rtol=5e-3)
    assert np.abs(loss - example.through(ExactLoss())()).min() > 1e-3


def test_no_tensor_grows_with_both_the_lattice_and_the_joiner():
    joiner = AdditiveJoiner(8, 8, vocabulary=64, width=32)

    @tf.function(autograph=False)
    def gradient(encoded, predicted):
        with tf.GradientTape() as tape:
            tape.watch(encoded)
            labels = Padded(tf.ones([2, 99], tf.int32), tf.constant([99, 99]))
            loss, _ = ExactLoss()(Padded(encoded, tf.constant([300, 300])), predicted, labels, joiner, Context())
        return tape.gradient(loss, encoded)

    graph = gradient.get_concrete_function(tf.zeros([2, 300, 8]), tf.zeros([2, 100, 8])).graph
    sizes = [output.shape.num_elements() or 0 for op in graph.get_operations() for output in op.outputs]
    assert 2 * 300 * 100 <= max(sizes) < 2 * 300 * 100 * 4


def test_only_negligible_cells_skip_the_backward_pass():
    sizes = [[1e4, 1e-2, 1e-4, 0], [1e-9, 1e-12, 0, 0], [np.inf, 1, 0, 0], [np.nan, 0, 0, 0], [0, 0, 0, 0]]
    kept = cells_that_matter(tf.constant(sizes)[:, None, :, None])[:, 0]
    np.testing.assert_array_equal(kept, [[1, 1, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]])


def test_occupancies_count_each_frames_blank_and_each_label_once():
    example = Example()
    arcs = joint_scores(example.joiner, *example.inputs(), Context())
    occupancy = lattice_scores(arcs, tf.constant(FRAMES), tf.constant(COUNTS)).occupancy.numpy()
    np.testing.assert_allclose(occupancy[..., 0].sum(2), tf.sequence_mask(FRAMES, 5, tf.float32), atol=1e-5)
    np.testing.assert_allclose(occupancy[..., 1].sum(1), tf.sequence_mask(COUNTS, 5, tf.float32), atol=1e-5)
