"""TrainRunner on models that have nothing to do with speech."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from rnnt.models import dropout
from rnnt.optimizers import Adam, AdamW, Sgd
from rnnt.runners import LossScale, TrainRunner, make_strategy
from rnnt.structs import LossOutput
from tests import support
from tests.runners.regression import SPEC, X, Y, cut, flat, regression


@pytest.mark.parametrize(("devices", "parts", "clip", "scale"), [("cpu", 1, None, None), ("cpu:2", 6, 0.5, 512.0)])
def test_momentum_updates_equal_those_worked_out_by_hand(devices, parts, clip, scale):
    model, runner = regression(Sgd(0.1, 0.9, clip), devices, loss_scale=scale and LossScale(scale))
    inputs, weights, velocity = np.column_stack([X, np.ones(10)]), flat(model), 0
    for _ in range(4):
        update, error = runner.update(cut(parts)), inputs @ weights - Y
        gradient = 2 * inputs.T @ error / 10
        norm = np.linalg.norm(gradient)
        velocity = 0.9 * velocity + gradient * min(1, (clip or np.inf) / norm)
        weights = weights - 0.1 * velocity
        np.testing.assert_allclose(flat(model), weights, atol=1e-6)
        reported = update.loss, update.terms["error"], update.grad_norm, update.weight
        assert reported == pytest.approx((np.mean(error**2), error.mean(), norm, 10), rel=1e-5)
    assert runner.traces == 1 and isinstance(update.loss, float)


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_adam_equals_kerass_and_decay_spares_biases(decay):
    model, runner = regression(AdamW(0.05, weight_decay=decay) if decay else Adam(0.05))
    twin = regression(Sgd(0))[0]
    optimizer = keras.optimizers.AdamW(0.05, decay, beta_2=0.98, epsilon=1e-9)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    for _ in range(5):
        runner.update(cut(2))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(twin(X)[:, 0] - Y))
        optimizer.apply(tape.gradient(loss, twin.trainable_weights), twin.trainable_weights)
    np.testing.assert_allclose(flat(model), flat(twin), atol=1e-5)


@pytest.mark.parametrize("row", [0, 9])
def test_a_skipped_update_leaves_weights_slots_averages_and_statistics(row):
    options = {"loss_scale": LossScale(8.0, growth_interval=2), "average_decay": 0.9}
    _, runner = regression(Adam(0.1), "cpu:2", lambda: [keras.layers.BatchNormalization()], **options)
    runner.update(cut(4))
    before, spoilt = runner.state(), X.copy()
    spoilt[row] = np.inf
    assert not runner.update(cut(4, spoilt)).applied
    changed = [name for name, value in runner.state().items() if not np.array_equal(value, before[name])]
    assert changed == ["counters/step", "counters/loss_scale"]
    assert [runner.update(cut(4)).loss_scale for _ in range(3)] == [4, 4, 8]
    assert all(np.isfinite(value).all() for value in runner.state().values())


def test_moving_statistics_are_averaged_and_stay_the_same_on_every_replica():
    model, runner = regression(Sgd(0.1), "cpu:2", lambda: [keras.layers.BatchNormalization(momentum=0.5)])
    runner.update(cut(4))
    for copy in model.layers[0].moving_mean.value.values:
        np.testing.assert_allclose(copy, 0.5 * X.mean(axis=0), atol=1e-6)


def test_sparse_gradients_and_weights_without_one():
    model = keras.Sequential(
        [keras.Input([], dtype="int32"), keras.layers.Embedding(4, 1, "zeros"), keras.layers.Dense(1)]
    )
    unused = model.layers[1].kernel.numpy()

    def objective(ids, context):
        return LossOutput(model.layers[0](ids)[:, 0], tf.ones_like(ids, tf.float32), {})

    TrainRunner(objective, model, Sgd(1.0), tf.TensorSpec([None], tf.int32)).update([[0, 2, 2], [2]])
    np.testing.assert_allclose(model.layers[0].embeddings.numpy()[:, 0], [-0.25, 0, -0.75, 0])
    np.testing.assert_array_equal(model.layers[1].kernel.numpy(), unused)


@pytest.mark.parametrize("stock", [False, True])
def test_replicas_micro_batches_and_steps_draw_different_dropout_masks(stock):
    strategy = make_strategy("cpu:2")
    with strategy.scope():
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(200, use_bias=False), keras.layers.Dropout(0.5)])

    def objective(x, context):
        y = model(x, training=True) if stock else dropout(model.layers[0](x), 0.5, context)
        return LossOutput(tf.reduce_sum(y, axis=1), tf.ones([1]), {})

    runner, masks = TrainRunner(objective, model, Sgd(0.0), tf.TensorSpec([1, 4]), strategy), []
    for _ in range(2):
        runner.update(list(np.eye(4, dtype="f")[:, None]))  # Row i of the kernel's gradient is shard i's mask.
        masks += list(next(iter(runner.gradients().values())) > 0)
    agreement = (np.array(masks)[:, None] == np.array(masks)).mean(axis=-1)[~np.eye(8, dtype=bool)]
    assert agreement.min() > 0.35 and agreement.max() < 0.65


def test_the_moving_average_is_lent_to_the_model_and_taken_back():
    model, runner = regression(Sgd(0.1), average_decay=0.2)
    average = 0
    for count in range(6):
        runner.update(cut(1))
        decay = min(0.2, count / (count + 10))
        average = decay * average + (1 - decay) * flat(model)
    current = flat(model)
    with runner.averaged_weights():
        np.testing.assert_allclose(flat(model), average, atol=1e-6)
    np.testing.assert_array_equal(flat(model), current)


def test_an_update_of_filler_alone_changes_nothing():
    model = regression(Sgd(0.1))[0]
    before, scale = flat(model), LossScale(8.0)
    runner = TrainRunner(
        lambda x, _: LossOutput(model(x)[:, 0], 0 * x[:, 0], {}), model, Sgd(0.1), SPEC[0], None, scale
    )
    assert not runner.update([X]).applied and scale.value == 8
    np.testing.assert_array_equal(flat(model), before)


def test_batches_that_do_not_divide_among_the_replicas_are_refused():
    with pytest.raises(ValueError, match="multiple of 2"):
        regression(Sgd(0.1), "cpu:2")[1].update(cut(3))


def test_the_manuals_example_learns():
    example = re.findall(r"```python\n(.*?)```", (support.ROOT / "docs/training-loop.md").read_text(), re.S)[-1]
    exec(example, names := {})
    assert names["update"].loss < 0.01 and names["strategy"].num_replicas_in_sync == 2


@pytest.mark.parametrize("thawed", [False, True])
def test_only_statistics_that_can_change_are_reduced(thawed):
    def layers():
        block = keras.Sequential([keras.layers.Dense(50), keras.layers.BatchNormalization()])
        block.trainable = False
        block.layers[1].trainable = thawed
        return [block]

    model, runner = regression(Sgd(0.1), layers=layers)
    runner.update(cut(1))
    assert runner._statistics.size == 100 * thawed
    assert model.layers[0].layers[1].moving_mean.numpy().any() == thawed
