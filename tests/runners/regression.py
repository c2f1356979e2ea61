"""A linear regression, whose updates can be worked out by hand."""

import keras
import numpy as np
import tensorflow as tf

from rnnt.runners import TrainRunner, make_strategy
from rnnt.structs import LossOutput

SPEC = tf.TensorSpec([None, 3]), tf.TensorSpec([None])
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(10, 3)).astype("f"), RNG.normal(size=10).astype("f")
INPUTS = np.column_stack([X, np.ones(10)])


def cut(parts, x=X):
    return list(zip(np.array_split(x, parts), np.array_split(Y, parts), strict=True))


def regression(optimizer, devices="cpu", layers=lambda: [], runner=TrainRunner, **options):
    strategy = make_strategy(devices)
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input([3]), *layers(), keras.layers.Dense(1, bias_initializer="ones")])

    def objective(batch, context):
        error = model(batch[0], training=True)[:, 0] - batch[1]
        return LossOutput(tf.square(error), tf.ones_like(error), {"error": error})

    return model, runner(objective, model, optimizer, SPEC, strategy, **options)


def flat(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights]).astype(np.float64)


def mean_gradient(weights):
    return 2 * INPUTS.T @ (INPUTS @ weights - Y) / 10
