"""Optimizers that tell weights apart."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.optimizers import Adam, AdamW, ByPart, Optimizer, Rule, Sgd, Weight
from tests import support
from tests.runners.regression import cut, flat, mean_gradient, regression


class Normalised(Optimizer):
    """Not element-wise: it sees all weights in one vector."""

    weight_decay = 0.3

    def direction(self, gradient, slots, count):
        return gradient / tf.norm(gradient), []


class LayerNormalised(Optimizer):
    """Scales each weight's gradient by the weight's norm over the root of its summed squares: a slot of one number."""

    slots = ("squares",)

    def slot_shapes(self, weight):
        return [()]

    def weight_direction(self, weight, value, gradient, slots, count):
        assert value.shape == gradient.shape == weight.shape
        squares = slots[0] + tf.reduce_sum(gradient**2)
        return gradient * tf.norm(value) / tf.sqrt(squares), [squares]


def test_an_optimizer_on_the_flat_vector_sees_all_weights_at_once():
    model, runner = regression(Normalised(0.1, None))
    weights = flat(model)
    runner.update(cut(1))
    direction = mean_gradient(weights) / np.linalg.norm(mean_gradient(weights)) + 0.3 * weights * [1, 1, 1, 0]
    np.testing.assert_allclose(flat(model), weights - 0.1 * direction, atol=1e-6)


def test_a_rule_that_needs_each_weight_and_a_slot_of_its_own_shape_resumes_on_other_devices():
    model, runner = regression(LayerNormalised(0.1, None), "cpu:2", average_decay=0.9)
    weights, squares = flat(model), np.zeros(2)
    for step in range(4):
        if step == 2:
            state, (model, runner) = runner.state(), regression(LayerNormalised(0.1, None), average_decay=0.9)
            runner.restore(state)
            support.assert_identical(runner.state(), state)
        runner.update(cut(2))
        gradient = mean_gradient(weights)
        for number, part in enumerate((slice(3), slice(3, 4))):
            squares[number] += np.sum(gradient[part] ** 2)
            weights[part] -= 0.1 * gradient[part] * np.linalg.norm(weights[part]) / np.sqrt(squares[number])
        np.testing.assert_allclose(flat(model), weights, atol=1e-6)


def test_parts_get_their_own_rate_decay_and_optimizer():
    def layers():
        return [keras.layers.Dense(2, bias_initializer="ones") for _ in range(2)]

    optimizer = ByPart(
        Sgd(0.1),
        rate_factors={"layers": 0.5, "layers/0/bias": 3},
        weight_decays={"layers/1": 0.25},
        optimizers={"layers/2": Adam(lambda step: 0.02 / (step + 1))},
    )
    runner = regression(optimizer, layers=layers)[1]
    before, update = runner.state(), runner.update(cut(2))
    for name, gradient in runner.gradients().items():
        weight = before[f"weights/{name}"]
        change = {
            "layers/0/bias": 0.3 * gradient,
            "layers/1/kernel": 0.05 * (gradient + 0.25 * weight),
        }.get(name, 0.01 * np.sign(gradient) if name.startswith("layers/2") else 0.05 * gradient)
        np.testing.assert_allclose(runner.state()[f"weights/{name}"], weight - change, atol=1e-6, err_msg=name)
    assert update.learning_rate == 0.1 and len(runner.gradients()) == 6


def test_a_part_ends_at_a_slash():
    weights = [Weight("encoder/blocks/1/kernel", (2, 2)), Weight("encoder/blocks/10/kernel", (2, 2))]
    default = AdamW(0.1)
    rules = ByPart(default, {"encoder/blocks/1": 0.5}).rules(weights)
    assert list(rules.values()) == [Rule(default, 0.5, 0.01), Rule(default, 1, 0.01)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (keras.optimizers.Adam, r"Keras optimizer.*rnnt\.optimizers\.Adam"),
        (lambda: ByPart(Sgd(0.1), optimizers={"layers": keras.optimizers.SGD()}), "SGD is a Keras optimizer"),
        (lambda: Adam, r"write @Adam\(\)"),
        (lambda: ByPart(Sgd(0.1), {"layer": 0.1}), "'layer', which holds no trained weight. Did you mean layers"),
        (lambda: ByPart(Sgd(0.1), {"layers": -1}), "at least 0"),
        (lambda: ByPart(Sgd(0.1), optimizers={"layers": Sgd(0.1, clip_norm=2)}), "clipped at once"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(UserError, match=message):
        regression(make())
