import contextlib

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from rnnt.models import LayerNorm, attention, dropout
from rnnt.models.attention import SelfAttention, position_interpolation
from rnnt.models.depthwise import DepthwiseConv
from rnnt.models.layers import MaskedBatchNorm
from rnnt.models.lstm import Lstm
from rnnt.structs import Context
from tools.gpu_counts.counting import simulated_gpu

RNG = np.random.default_rng(0)


def normal(*shape):
    return tf.constant(RNG.normal(size=shape), tf.float32)


def assert_same_function(ours, theirs, x, weights):
    """Equal values, and equal gradients under a random upstream gradient."""
    sources = [x, *(weight.value for weight in weights)]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        actual, expected = ours(x), theirs(x)
    upstream = normal(*expected.shape)
    gradients = (tape.gradient(y, sources, upstream) for y in (actual, expected))
    for one, other in [(actual, expected), *zip(*gradients, strict=True)]:
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("frames", "size", "before"), [(1, 3, 1), (33, 32, 16), (64, 15, 14), (70, 41, 20), (5, 1, 0)])
def test_depthwise_convolution_equals_tensorflows(frames, size, before):
    layer, after = DepthwiseConv("conv", 6, size, before), size - 1 - before

    def stock(x):
        padded = tf.pad(x, [[0, 0], [before, after], [0, 0]])[:, None]
        return tf.nn.depthwise_conv2d(padded, tf.transpose(layer.kernel)[None, :, :, None], [1] * 4, "VALID")[:, 0]

    def ours(x):
        return tf.reshape(layer(tf.reshape(x, [-1, 6]), layer.tiling(tf.ones([3, frames], bool))), x.shape)

    assert_same_function(ours, stock, normal(3, frames, 6), layer.weights)


@pytest.fixture(params=[contextlib.nullcontext, simulated_gpu], ids=["cpu", "gpu"])
def either_device(request):
    """Runs a test on the ops that a CPU gets, and on those that a GPU gets."""
    with request.param():
        yield


def test_layer_norm_equals_its_definition(either_device):
    layer = LayerNorm("norm", 6)
    for weight in layer.weights:
        weight.assign(normal(6))

    def plain(x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) / tf.sqrt(variance + 1e-5) * layer.scale + layer.offset

    assert_same_function(layer, plain, 3 + normal(2, 5, 6), layer.weights)


def test_batch_norm_equals_kerass_on_the_valid_frames():
    ours, theirs = MaskedBatchNorm("norm", 4, 0.9), layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    x, valid = 2 + normal(9, 4), tf.range(9) < 6
    for training in (True, False):
        np.testing.assert_allclose(ours(x, valid, Context(training))[:6], theirs(x[:6], training=training), atol=1e-5)


def test_batch_norms_gradient_equals_autodiffs():
    layer, valid = MaskedBatchNorm("norm", 4), tf.range(9) < 6
    for weight in layer.trainable_weights:
        weight.assign(normal(4))

    def plain(x):
        mean, variance = tf.nn.moments(x[:6], [0])
        return (x - mean) / tf.sqrt(variance + 1e-5) * layer.scale + layer.offset

    assert_same_function(lambda x: layer(x, valid, Context(True)), plain, 2 + normal(9, 4), layer.trainable_weights)


def test_the_lstm_equals_kerass(either_device):
    ours, theirs, x = Lstm("lstm", 3, 4), layers.LSTM(4, return_sequences=True), normal(2, 5, 3)
    theirs.build(x.shape)
    theirs.set_weights([ours.from_input.kernel.numpy(), ours.from_state.kernel.numpy(), theirs.get_weights()[2]])
    np.testing.assert_allclose(ours(x, ours.initial_state(2))[0], theirs(x), atol=1e-6)


def test_the_projected_lstm_with_layer_norm_equals_its_definition():
    layer, x = Lstm("lstm", 3, 5, projection=2, layer_norm=True), normal(4, 3)
    for weight in layer.weights:
        weight.assign(normal(*weight.shape))
    w, u, p, scale, offset = (
        np.float64(weight.numpy())
        for weight in (
            layer.from_input.kernel,
            layer.from_state.kernel,
            layer.projection.kernel,
            layer.gate_scale,
            layer.gate_offset,
        )
    )
    output, cell = np.zeros(2), np.zeros(5)
    for frame, actual in zip(x.numpy(), layer(x[None], layer.initial_state(1))[0][0], strict=True):
        gates = (frame @ w + output @ u).reshape(4, 5)
        gates = (gates - gates.mean(1, keepdims=True)) / np.sqrt(gates.var(1, keepdims=True) + 1e-5)
        i, f, g, o = (gates.ravel() * scale + offset).reshape(4, 5)
        cell = cell / (1 + np.exp(-f - 1)) + np.tanh(g) / (1 + np.exp(-i))
        output = np.tanh(cell) / (1 + np.exp(-o)) @ p
        np.testing.assert_allclose(actual, output, atol=1e-5)


@pytest.mark.parametrize(("positions", "shift_from"), [("relative", 8), ("relative", 9), ("rotary", 8)])
def test_attention_equals_its_definition(positions, shift_from, monkeypatch):
    monkeypatch.setattr(attention, "_SHIFT_FROM_WIDTH", shift_from)
    layer, distance = SelfAttention("attention", 8, 2, positions), np.subtract.outer(range(5), range(5))
    for weight in layer.weights:
        weight.assign(0.5 * normal(*weight.shape))

    def plain(x):
        q, k, v = (tf.reshape(part(x), [3, 5, 2, 4]) for part in (layer.query, layer.key, layer.value))
        if positions == "rotary":
            turn = np.exp(1j * distance[..., None] * 10000.0 ** -np.array([0, 0.5])).astype(np.complex64)
            q, k = tf.complex(q[..., :2], q[..., 2:]), tf.complex(k[..., :2], -k[..., 2:])
            scores = tf.math.real(tf.einsum("bihd,bjhd,ijd->bhij", q, k, turn)) / 2
        else:
            angles = distance[..., None] * 10000.0 ** -np.array([0, 0.25, 0.5, 0.75])
            codes = layer.distance(tf.constant(np.concatenate([np.sin(angles), np.cos(angles)], -1), tf.float32))
            asking = q / 2 + tf.reshape(layer.distance_bias, [2, 4])
            scores = tf.einsum("bihd,bjhd->bhij", q / 2, k)
            scores += tf.einsum("bihd,ijhd->bhij", asking, tf.reshape(codes, [5, 5, 2, 4]))
        return layer.merge(tf.reshape(tf.einsum("bhij,bjhd->bihd", tf.nn.softmax(scores), v), [15, 8]))

    assert_same_function(lambda x: layer(x, layer.view(tf.ones([3, 5], bool))), plain, normal(15, 8), layer.weights)


@pytest.mark.parametrize(("frames", "count"), [(1, 14), (250, 38), (3000, 57)])
def test_interpolated_frequencies_give_the_same_encodings_at_every_distance(frames, count):
    frequencies, distances = (
        (10000.0 ** -np.linspace(0, 1, 72, endpoint=False)).astype("f"),
        np.arange(-frames, frames + 1),
    )
    fewer, matrix = position_interpolation(frequencies, tf.constant(frames))

    def codes(frequencies):
        angles = distances[:, None] * np.asarray(frequencies, float)
        return np.concatenate([np.sin(angles), np.cos(angles)], 1)

    assert len(fewer) == count
    np.testing.assert_allclose(codes(fewer) @ matrix.numpy().T, codes(frequencies), atol=3e-6)


def test_attention_with_interpolated_frequencies_is_the_same():
    layer, mask = SelfAttention("attention", 144, 4, "relative"), tf.sequence_mask([40, 25])
    short, whole = layer.view(mask, training=True), layer.view(mask)
    assert short.encodings.shape[1] < 0.4 * whole.encodings.shape[1]
    assert_same_function(lambda x: layer(x, short), lambda x: layer(x, whole), normal(80, 144), layer.weights)


def test_dropout_keeps_the_mean_and_differs_between_calls(either_device):
    context, ones = Context(training=True), tf.ones([301, 333])
    first, second = dropout(ones, 0.1, context).numpy(), dropout(ones, 0.1, context).numpy()
    assert (first.mean(), np.mean(first == 0)) == pytest.approx((1, 0.1), abs=0.004)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.01, abs=0.002)
    np.testing.assert_array_equal(dropout(ones, 0.1, Context(training=True)), first)
    assert dropout(ones, 0.1, Context()) is ones


def test_dropouts_gradient_has_its_mask_and_gain(either_device):
    x = normal(2, 9, 7)
    mask = dropout(tf.ones_like(x), 0.25, Context(training=True), gain=1.5)
    assert set(mask.numpy().ravel()) == {0, 2}
    assert_same_function(lambda x: dropout(x, 0.25, Context(training=True), gain=1.5), lambda x: x * mask, x, [])
