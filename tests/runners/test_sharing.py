"""Replicas share batch norm's statistics, and reduce their gradients in buckets."""

import numpy as np
import pytest
import tensorflow as tf

from rnnt.ops.devices import replica_sum
from rnnt.ops.normalization import batch_norm
from rnnt.runners import gradients
from tests.runners import shared_norm
from tests.runners.shared_norm import VALID, X, train, trainer


@pytest.fixture(scope="module")
def alone():
    return train(trainer("cpu"))


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("overlap", [False, True])
def test_two_replicas_make_the_updates_of_one(alone, overlap):
    assert_close(train(trainer("cpu:2", overlap_reduction=overlap)), alone)
    assert alone["weights/blocks/1/norm/mean"].any() and not alone["weights/blocks/2/norm/mean"].any()


@pytest.mark.slow
def test_two_hosts_make_the_updates_of_one(alone, worker, tmp_path):
    first, second = (worker(i, "tests.runners.shared_norm", tmp_path / f"{i}.npz") for i in (0, 1))
    with first, second:
        first.finish(), second.finish()
    for i in (0, 1):
        assert_close(dict(np.load(tmp_path / f"{i}.npz")), alone)


def test_xla_on_cpus_gives_way_to_sharing_and_says_so(alone, caplog):
    assert_close(train(trainer("cpu:2", jit_compile=True)), alone)
    assert caplog.text.count("runs without XLA") == 1


def test_without_sharing_a_replica_is_like_a_micro_batch(caplog):
    halves = [(X[:6], VALID[:6]), (X[6:], VALID[6:])]
    two, one = trainer("cpu:2", jit_compile=True, share_statistics=False), trainer("cpu")
    two.update(halves), one.update(halves)
    assert_close(two.state(), one.state())
    assert "without XLA" not in caplog.text


def test_a_norm_within_a_branch_keeps_to_its_replica_and_says_so(caplog):
    class Branching(shared_norm.Model):
        def call(self, batch, context):
            x, valid = batch
            x = tf.cond(context.step >= 0, lambda: self.blocks[0].mix(x) + normalized(x, valid), lambda: x)
            return shared_norm.LossOutput(tf.reduce_sum(x, 1), tf.cast(valid, tf.float32), {})

    def normalized(x, valid):
        return batch_norm(x, valid, tf.ones([3]), tf.zeros([3]))[0]

    assert trainer("cpu:2", Branching).update([(X, VALID)] * 2).applied
    assert "its own statistics" in caplog.text


def test_overlapping_is_right_for_several_micro_batches_too():
    quarters = list(zip(np.split(X, 4), np.split(VALID, 4), strict=True))
    late, early = (trainer("cpu:2", overlap_reduction=overlap) for overlap in (False, True))
    late.update(quarters), early.update(quarters)
    assert_close(early.gradients(), late.gradients())


def test_the_last_layers_bucket_is_reduced_first_and_needs_no_gradient_of_the_first(monkeypatch):
    def recording(vector):
        reduced.append(vector)
        return replica_sum(vector)

    def needs(tensor):
        found, waiting = set(), [tensor.op]
        while waiting:
            if (op := waiting.pop()) not in found:
                found.add(op)
                waiting += [*(each.op for each in op.inputs), *op.control_inputs]
        return any("gradient_tape" in op.name and "block_0" in op.name for op in found)

    reduced = []
    monkeypatch.setattr(gradients, "replica_sum", recording)
    trainer("cpu:2", overlap_reduction=True).update([(X, VALID)] * 2)
    waits_for_the_first_block = [needs(vector) for vector in reduced if vector.device.endswith("CPU:0")]
    assert waits_for_the_first_block == sorted(waits_for_the_first_block) and len(reduced) >= 8
    assert not waits_for_the_first_block[0] and waits_for_the_first_block[-1]
