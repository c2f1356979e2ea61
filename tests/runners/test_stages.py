"""Subclasses of TrainRunner, and its halves in every order."""

import signal

import numpy as np
import pytest
import tensorflow as tf

from rnnt.optimizers import Sgd
from rnnt.runners import LossScale, TrainRunner
from rnnt.structs import LossOutput
from tests.runners.regression import SPEC, X, cut, flat, mean_gradient, regression


class EveryStage(TrainRunner):
    """Doubles each micro-batch's gradient, adds 5 to the sum, and negates the bias's before a ceiling on weights."""

    def compute_gradients(self, batch, context):
        result = super().compute_gradients(batch, context)
        return result._replace(gradients={name: 2 * gradient for name, gradient in result.gradients.items()})

    def reduce_gradients(self, gradients):
        return {name: total + 5 for name, total in super().reduce_gradients(dict(gradients)).items()}

    def apply_gradients(self, gradients, count, learning_rates):
        signed = {name: -gradient if "bias" in name else gradient for name, gradient in gradients.items()}
        super().apply_gradients(signed, count, learning_rates)
        for weight in self.trainable_weights.values():
            weight.assign(tf.minimum(weight, 0.7))


def test_overridden_stages_keep_accumulation_loss_scaling_clipping_and_replicas():
    model, runner = regression(Sgd(0.1, 0, 0.5), "cpu:2", runner=EveryStage, loss_scale=LossScale(512.0))
    weights = flat(model)
    for _ in range(3):
        gradient = 2 * mean_gradient(weights) + 5 / 10
        assert runner.update(cut(6)).grad_norm == pytest.approx(np.linalg.norm(gradient), rel=1e-5)
        weights = np.minimum(weights - 0.1 * 0.5 * gradient / np.linalg.norm(gradient) * [1, 1, 1, -1], 0.7)
        np.testing.assert_allclose(flat(model), weights, atol=1e-6)
    np.testing.assert_array_equal(*model.layers[0].kernel.value.values)


@pytest.fixture(scope="module")
def shared():
    model, runner = regression(Sgd(0.1, 0), average_decay=0.5)
    runner.update(cut(1))
    return model, runner, runner.state()


@pytest.fixture
def descent(shared):
    """A runner at step 1, and a check that it has made exactly one update on all the data since."""
    model, runner, state = shared
    runner.restore(state)
    expected = flat(model) - 0.1 * mean_gradient(flat(model))

    def check():
        assert runner.step == runner.applied == 2
        np.testing.assert_allclose(flat(model), expected, atol=1e-6)

    return runner, check


def test_accumulating_twice_loses_nothing_and_finishing_twice_doubles_nothing(descent):
    runner, check_one_update = descent
    with pytest.raises(RuntimeError, match=r"accumulate\(\) first"):
        runner.finish()
    runner.accumulate(cut(3)[:1])
    with pytest.raises(RuntimeError, match="after finish"):
        runner.gradients()
    runner.accumulate(cut(3)[1:2])
    assert runner.update(cut(3)[2:]).weight == 10
    with pytest.raises(RuntimeError, match=r"accumulate\(\) first"):
        runner.finish()
    check_one_update()


@pytest.mark.parametrize("earlier", [False, True])
def test_a_failed_half_leaves_no_part_of_its_gradients(descent, earlier):
    runner, check_one_update = descent
    if earlier:
        runner.accumulate(cut(2))
    with pytest.raises(TypeError):
        runner.accumulate([*cut(2), "no batch"])
    if earlier:
        with pytest.raises(RuntimeError, match="discard"):
            runner.update(cut(2))
        runner.discard()
    runner.update(cut(2))
    check_one_update()


def test_restoring_forgets_what_was_accumulated_and_the_average_cannot_be_trained(descent):
    runner, check_one_update = descent
    runner.accumulate(cut(2)[:1])
    runner.restore(runner.state())
    with runner.averaged_weights(), pytest.raises(RuntimeError, match="would be lost"):
        runner.update(cut(2))
    runner.update(cut(2))
    check_one_update()


def test_ctrl_c_cannot_part_the_weights_from_the_step(descent, monkeypatch):
    runner, check_one_update = descent
    apply = runner._apply
    monkeypatch.setattr(runner, "_apply", lambda *inputs: (apply(*inputs), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        runner.update(cut(2))
    check_one_update()


def test_an_objective_may_report_any_number_of_terms():
    model = regression(Sgd(0.1))[0]

    def objective(x, context):
        return LossOutput(model(x)[:, 0], tf.ones_like(x[:, 0]), {f"term {i}": i * x[:, 1] for i in range(40)})

    terms = TrainRunner(objective, model, Sgd(0.1), SPEC[0]).update([X[:3], X[3:]]).terms
    assert terms == pytest.approx({f"term {i}": i * X[:, 1].mean() for i in range(40)}, rel=1e-5)


def test_a_loss_scale_that_is_set_after_the_first_update_takes_effect():
    runner = regression(Sgd(0.1))[1]
    assert runner.update(cut(1)).applied
    runner.loss_scale = LossScale(3e38)
    assert not runner.update(cut(1)).applied
