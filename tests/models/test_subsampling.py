from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from rnnt.models import ConvSubsampling, DepthwiseSubsampling
from rnnt.module import building
from rnnt.ops import devices
from rnnt.structs import Padded

RNG = np.random.default_rng(0)


def passes(layer, features):
    with tf.GradientTape() as tape:
        tape.watch(features.values)
        frames = tf.cast(layer(features).values, tf.float32)
        total = tf.reduce_sum(tf.sin(frames))
    gradients = tape.gradient(total, [features.values, *(weight.value for weight in layer.weights)])
    return [frames, *map(tf.convert_to_tensor, gradients)]


@pytest.mark.parametrize("bands", [8, 11])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(ConvSubsampling, {}), (DepthwiseSubsampling, {"masked": True}), (DepthwiseSubsampling, {"causal": True})],
)
def test_the_first_stage_as_a_product_equals_the_convolution(kind, settings, bands):
    layer = kind(bands, 6, stride=8, channels=5, **settings)
    for weight in layer.weights:
        weight.assign(0.4 * RNG.normal(size=weight.shape))
    features = Padded(tf.constant(RNG.normal(size=(2, 29, bands)), tf.float32), tf.constant([29, 10]))
    as_product = passes(layer, features)
    layer.prepare_for_export()
    for actual, expected in zip(as_product, passes(layer, features), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_depthwise_gradients_in_bfloat16_are_near_those_in_float32():
    features = Padded(tf.constant(RNG.normal(size=(4, 64, 16)), tf.float32), tf.constant([64] * 4))
    results = []
    for precision in ("float32", "mixed_bfloat16"):
        with building(precision, 0):
            results.append(passes(DepthwiseSubsampling(16, 6, stride=4, channels=8), features))
    for exact, rounded in zip(*results, strict=True):
        assert np.linalg.norm(rounded - exact) < 0.15 * np.linalg.norm(exact)


def test_a_cpu_without_avx512_convolves_no_batch_of_one(monkeypatch):
    layer = ConvSubsampling(8, 6, channels=4)
    features = Padded(tf.constant(RNG.normal(size=(1, 13, 8)), tf.float32), tf.constant([11]))
    results = []
    for only_avx2, rows in [(False, 1), (True, 2)]:
        monkeypatch.setattr(devices, "_has_only_avx2", mock.Mock(return_value=only_avx2))
        with mock.patch.object(tf.nn, "conv2d", wraps=tf.nn.conv2d) as convolution:
            results.append(passes(layer, features))
        assert convolution.call_args.args[0].shape[0] == rows
    for plain, with_filler in zip(*results, strict=True):
        np.testing.assert_allclose(with_filler, plain, rtol=1e-4, atol=1e-5)
