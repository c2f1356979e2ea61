"""Adapters, frozen weights and recomputation, on layers alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from rnnt.fine_tuning import FineTuning, lora
from rnnt.models import ConformerEncoder, Linear, LstmEncoder
from rnnt.module import Module, building, initialize, named_weights, uninitialized
from rnnt.optimizers import Adam, Sgd
from rnnt.runners import TrainRunner, optimizer_state
from rnnt.structs import Context, LossOutput, Padded

FEATURES = Padded(np.random.default_rng(0).normal(size=(2, 24, 8)).astype("f"), np.array([24, 17], np.int32))
SPEC = Padded(tf.TensorSpec([None, None, 8]), tf.TensorSpec([None], tf.int32))
ENCODERS = {
    "conformer": lambda: ConformerEncoder(
        8, 8, blocks=2, heads=2, kernel_size=3, convolution_norm="batch", dropout=0.3
    ),
    "lstm": lambda: LstmEncoder(8, units=6, layers=2, projection=8, reduce_after=1),
}


class Objective(Module):
    def __init__(self, encoder):
        super().__init__("objective")
        self.encoder, self.head = encoder, keras.layers.Dense(3)
        self.head.build([1, encoder.width])

    def call(self, features, context):
        loss = tf.reduce_sum(tf.sin(self.head(self.encoder(features, context).zeroed())), [1, 2])
        return LossOutput(loss, tf.ones_like(loss), {})


def build(kind="conformer", **settings):
    with building("float32", 0):
        objective = Objective(ENCODERS[kind]())
        FineTuning("source", **settings).freeze(objective, list(named_weights(objective)))
    return objective


def arrays(layer):
    return {name: weight.numpy().astype("f") for name, weight in named_weights(layer).items()}


def perturb(objective):
    rng = np.random.default_rng(1)
    for name, weight in named_weights(objective).items():
        if lora.is_adapter(name):
            weight.assign(rng.normal(0, 0.2, weight.shape).astype("f"))


def loss_of(objective):
    return objective(tf.nest.map_structure(tf.constant, FEATURES), Context()).loss.numpy()


def trainer_of(objective, optimizer=None, **options):
    return TrainRunner(objective, objective, optimizer or Sgd(0.01), SPEC, **options)


def operations(trainer):
    return trainer._accumulate.get_concrete_function().graph.get_operations()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_adapters_start_as_nothing_and_merge_into_the_same_outputs(kind, dtype):
    plain, adapted = build(kind), build(kind, adapter_rank=2, adapted=["encoder", "head"], frozen_dtype=dtype)
    np.testing.assert_allclose(loss_of(adapted), loss_of(plain), atol=1e-5 if dtype == "float32" else 0.2)
    assert {weight.dtype for weight in adapted.weights} == {"float32", dtype}
    perturb(adapted)
    assert np.abs(loss_of(adapted) - loss_of(plain)).max() > 0.3
    stored = arrays(adapted)
    for name, weight in named_weights(plain).items():
        weight.assign(lora.merged(name, stored[name], stored))
    np.testing.assert_allclose(loss_of(adapted), loss_of(plain), atol=1e-4)


def test_the_mean_of_adapters_is_the_mean_of_their_products():
    rng = np.random.default_rng(0)
    downs, ups = rng.normal(size=(3, 5, 2)), rng.normal(size=(3, 2, 4))
    mean = {name: lora.mean_factor(name, x) for name, x in {"a/adapter_down": downs, "a/adapter_up": ups}.items()}
    np.testing.assert_allclose(lora.merged("a/kernel", np.ones((5, 4)), mean), 1 + 2 * (downs @ ups).mean(0))


def test_frozen_weights_get_no_state_and_no_backward_pass_reaches_below_the_trained_ones():
    objective = build(adapter_rank=2, adapted="encoder/blocks/1/*/expand", frozen_dtype="bfloat16")
    before, trainer = arrays(objective), trainer_of(objective, Adam(0.01), average_decay=0.9)
    for _ in range(2):
        trainer.update([FEATURES])
    moved = {name for name, array in arrays(objective).items() if not np.array_equal(array, before[name])}
    assert moved == {f"encoder/blocks/1/{m}/expand/adapter_{f}" for m in ("first", "last") for f in ("down", "up")}
    kept = {name for name in trainer.state() if name.startswith(("optimizer", "average"))}
    assert kept == {f"{kind}/{name}" for kind in ("optimizer/mean", "optimizer/square", "average") for name in moved}
    backward = " ".join(op.name for op in operations(trainer) if "gradient_tape" in op.name)
    assert "block_1" in backward and "block_0" not in backward and "subsampling" not in backward


def test_a_bfloat16_kernel_passes_the_gradient_of_its_rounded_value():
    half, full = (build(adapter_rank=2, frozen_dtype=dtype) for dtype in ("bfloat16", "float32"))
    perturb(half)
    for name, array in arrays(half).items():
        named_weights(full)[name].assign(array)
    found = []
    for trainer in map(trainer_of, (half, full)):
        trainer.update([FEATURES])
        found.append(trainer.gradients())
    for name, gradient in found[1].items():
        np.testing.assert_allclose(found[0][name], gradient, atol=1e-5, err_msg=name)


def test_statistics_that_are_named_stay_while_their_layer_trains():
    norm = "encoder/blocks/0/convolution/inner_norm"
    objective = build(frozen=[f"{norm}/mean", f"{norm}/variance"])
    before = arrays(objective)
    trainer_of(objective).update([FEATURES])
    still = {name for name, array in arrays(objective).items() if np.array_equal(array, before[name])}
    assert {name for name in still if "inner_norm" in name} == {f"{norm}/mean", f"{norm}/variance"}


@pytest.mark.parametrize(("kind", "rank"), [("conformer", 0), ("conformer", 2), ("lstm", 0)])
def test_recomputed_blocks_give_the_same_update_with_dropout_and_batch_statistics(kind, rank):
    states, sizes = [], []
    for recompute in (False, True):
        objective = build(kind, adapter_rank=rank)
        perturb(objective)
        for block in objective.encoder.blocks if kind == "conformer" else objective.encoder.lstms:
            block.recompute = recompute
        trainer = trainer_of(objective)
        trainer.update([FEATURES])
        states.append(trainer.state())
        sizes.append(sum(op.type in ("Softmax", "StatelessWhile") for op in operations(trainer)))
    assert sizes[1] == sizes[0] + 2
    for name, expected in states[0].items():
        np.testing.assert_allclose(states[1][name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_model_that_is_updated_in_parts_gets_the_same_update(monkeypatch):
    states = []
    for numbers in (1 << 25, 200):
        monkeypatch.setattr(optimizer_state, "_GROUP_NUMBERS", numbers)
        trainer = trainer_of(build("lstm"), Adam(0.01), average_decay=0.9)
        for _ in range(2):
            trainer.update([FEATURES])
        states.append(trainer.state())
    assert len(trainer._optimizer_state._groups) > 2
    for name, expected in states[0].items():
        np.testing.assert_allclose(states[1][name], expected, rtol=1e-5, atol=1e-7, err_msg=name)


def test_a_weight_that_is_initialised_late_gets_the_value_that_it_would_have_had():
    with building("float32", 3):
        usual = Linear("large", 300, 300)
    with building("float32", 3), uninitialized():
        late = Linear("large", 300, 300)
    initialize(late.kernel)
    np.testing.assert_array_equal(late.kernel.numpy(), usual.kernel.numpy())
