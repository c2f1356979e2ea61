"""The LSTM's hand-written gradient, and its branch for cuDNN."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from rnnt.models.lstm import Lstm
from rnnt.module import building
from rnnt.ops import devices
from tools.gpu_counts import cudnn, kernels
from tools.gpu_counts.counting import count, simulated_gpu

RNG = np.random.default_rng(0)
SIGNATURE = [tf.TensorSpec([None, None, 3])]
X = tf.constant(RNG.normal(size=(2, 6, 3)), tf.float32)
needs_gpu_kernels = pytest.mark.skipif(not kernels.has_gpu_kernels(), reason="this TensorFlow has no GPU kernels")


def randomized(precision="float32", **options):
    with building(precision, 0):
        layer = Lstm("lstm", 3, 5, **options)
    for weight in layer.weights:
        weight.assign(0.7 * RNG.normal(size=weight.shape))
    return layer


def step_by_step(layer, x, state):
    """Through autodiff, with no loop in the graph."""
    outputs = []
    for t in range(x.shape[1]):
        output, state = layer(x[:, t : t + 1], state)
        outputs.append(output)
    return tf.concat(outputs, axis=1), state


def values_and_gradients(layer, x, run=lambda layer, *inputs: layer(*inputs)):
    """From a state that is not zero, and with a gradient for the last state too."""
    state = layer.cast(tf.sin(x[:, 0, :1] + tf.range(float(layer.width)))), tf.cos(x[:, 1, :1] * tf.range(5.0))
    sources = [x, *state, *(weight.value for weight in layer.weights)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = tf.nest.flatten(run(layer, x, state))
        loss = sum(tf.reduce_sum(tf.sin(3 * tf.cast(each, tf.float32))) for each in results)
    return [*results, *tape.gradient(loss, sources)]


def traced(layer, **options):
    return tf.function(lambda x: values_and_gradients(layer, x), SIGNATURE, autograph=False, **options)


def assert_close(actual, expected, tolerance=2e-5):
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype == other.dtype
        one, other = (tf.cast(each, tf.float32).numpy() for each in (one, other))
        np.testing.assert_allclose(one, other, atol=tolerance * np.abs(other).max())


@pytest.mark.parametrize(
    "options", [{}, {"projection": 2}, {"layer_norm": True}, {"projection": 2, "layer_norm": True}]
)
def test_the_loops_gradient_equals_autodiffs(options):
    layer = randomized(**options)
    expected = values_and_gradients(layer, X, step_by_step)
    assert_close(values_and_gradients(layer, X), expected)
    assert_close(traced(layer, jit_compile=len(options) == 2)(X), expected)


@needs_gpu_kernels
@pytest.mark.parametrize("options", [{}, {"projection": 2, "layer_norm": True}])
def test_mixed_precision_on_a_gpu(options):
    with simulated_gpu():
        layer = randomized("mixed_float16", **options)
        assert_close(traced(layer)(X), values_and_gradients(layer, X, step_by_step), tolerance=0.05)


@needs_gpu_kernels
def test_cudnn_gets_the_weights_in_its_layout_with_an_adapter_added():
    layer = randomized()
    layer.from_input.add_adapter(2, 0.5, "ones")
    layer.from_input.adapter_up.assign(0.3 * RNG.normal(size=(2, 20)))
    expected = values_and_gradients(layer, X, step_by_step)
    with simulated_gpu(), mock.patch.object(cudnn, "_backward", side_effect=cudnn._backward) as backward:
        assert_close(traced(layer)(X), expected)
    assert backward.call_count == 1


@needs_gpu_kernels
def test_the_stand_in_for_cudnn_reads_the_layout_that_keras_writes():
    theirs = keras.layers.LSTM(4, return_sequences=True, bias_initializer="random_normal", use_cudnn=False)
    expected, theirs.use_cudnn = theirs(X), True
    with (
        cudnn.standing_in(),
        mock.patch.object(tf.config, "list_logical_devices", return_value=["a GPU"]),
        mock.patch.object(cudnn, "_forward", side_effect=cudnn._forward) as forward,
    ):
        np.testing.assert_allclose(theirs(X), expected, atol=1e-6)
    assert forward.call_count == 1


@needs_gpu_kernels
def test_the_real_ops_accept_the_call_and_have_gpu_kernels_but_xla_and_exports_get_the_loop():
    def cudnn_ops(**options):
        graph = traced(layer, **options).get_concrete_function().graph
        return [op.node_def for op in graph.get_operations() if op.type.startswith("Cudnn")]

    layer = randomized()
    with mock.patch.object(devices, "_type_of", return_value="GPU"):
        real, compiled = cudnn_ops(), cudnn_ops(jit_compile=True)
        layer.prepare_for_export()
        exported = cudnn_ops()
    assert [node.op for node in real] == ["CudnnRNNV3", "CudnnRNNBackpropV3"] and all(map(kernels.on_gpu, real))
    assert compiled == exported == []


@needs_gpu_kernels
def test_a_step_of_the_loop_waits_for_nothing():
    with simulated_gpu():
        function = traced(randomized(projection=2, layer_norm=True))
        counts = count(lambda: function(X))
    assert (counts.turns.total(), dict(counts.waits), dict(counts.no_kernel)) == (12, {"a call's results": 1}, {})
