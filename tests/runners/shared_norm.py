"""Two updates of a small model with batch norm: `python -m tests.runners.shared_norm OUTPUT` as one of two workers."""

import sys
from unittest import mock

import numpy as np
import tensorflow as tf

from rnnt.models.layers import Linear, MaskedBatchNorm
from rnnt.module import Module, building
from rnnt.optimizers import Sgd
from rnnt.runners import LossScale, TrainRunner, gradients, make_strategy
from rnnt.structs import LossOutput

SPEC = tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.bool)
# The first rows differ from the others in mean and in spread, and the mean dwarfs the spread.
X = (100 + np.random.default_rng(0).normal(size=(12, 3)) * np.linspace(0.3, 3, 12)[:, None]).astype("f")
X[:4] += 2
VALID = np.arange(12) % 5 != 1


class Block(Module):
    def __init__(self, name):
        super().__init__(name)
        self.norm, self.mix = MaskedBatchNorm("norm", 3), Linear("mix", 3, 3)

    def call(self, x, valid, context):
        return tf.tanh(self.mix(self.norm(x, valid, context)))


class Model(Module):
    def __init__(self):
        super().__init__("model")
        self.blocks = [Block(f"block_{i}") for i in range(3)]
        self.blocks[1].recompute = True
        self.blocks[2].norm.trainable = False

    def call(self, batch, context):
        x, valid = batch
        for block in self.blocks:
            x = block(x, valid, context)
        return LossOutput(tf.reduce_sum(tf.square(x - 0.5), 1), tf.cast(valid, tf.float32), {})


def trainer(devices, model=Model, jit_compile=False, **attributes):
    strategy = make_strategy(devices)
    with strategy.scope(), building("float32", 0):
        built = model()
    with mock.patch.object(gradients, "_BUCKET_NUMBERS", 9):
        runner = TrainRunner(built, built, Sgd(0.1), SPEC, strategy, LossScale(64.0), jit_compile=jit_compile)
    vars(runner).update(attributes)
    return runner


def train(runner, share=slice(None)):
    """On two replicas the first update is split unevenly, and in the second one replica has only filler."""
    whole = [(X, VALID)]
    for parts in [(X[:4], VALID[:4]), (X[4:], VALID[4:])], [(X[:1], np.array([False])), *whole]:
        assert runner.update(parts[share] if runner._strategy.num_replicas_in_sync > 1 else whole).applied
    return runner.state()


if __name__ == "__main__":
    runner = trainer("auto", overlap_reduction=True)
    index = runner._strategy.cluster_resolver.task_id
    np.savez(sys.argv[1], **train(runner, slice(index, index + 1)))
