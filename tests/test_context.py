"""Random keys follow from the layers' names."""

import numpy as np
import pytest
import tensorflow as tf

from rnnt.models import ConformerEncoder, dropout
from rnnt.module import Module, building
from rnnt.structs import Batch, Context, Padded

ONES = tf.ones([4, 50])


class Mask(Module):
    def call(self, x, context):
        return dropout(x, 0.5, context)


class Calling(Module):
    def __init__(self, function):
        super().__init__("outer")
        self.function = function

    def call(self, context):
        return self.function(context)


def masks(*layers, **place):
    return Calling(lambda context: [layer(ONES, context=context) for layer in layers])(Context(training=True, **place))


def test_adding_a_layer_changes_no_other_layers_mask():
    np.testing.assert_array_equal(masks(Mask("a"), Mask("c")), masks(Mask("a"), Mask("b"), Mask("c"))[::2])


def test_names_twins_repeated_calls_steps_shards_and_seeds_all_differ():
    a = Mask("a")
    drawn = masks(a, a, Mask("a"), Mask("b")) + [masks(a, **{place: 1})[0] for place in ("step", "shard", "seed")]
    kept = np.reshape(drawn, (7, -1)) > 0
    agreement = (kept[:, None] == kept).mean(axis=-1)[~np.eye(7, dtype=bool)]
    assert agreement.min() > 0.35 and agreement.max() < 0.65


class Recomputed(Module):
    """Runs a Conformer block again in the backward pass."""

    def __init__(self, block):
        super().__init__(block.name)
        self.block, self.attention, self.convolution, self.calls = block, block.attention, block.convolution, 0

    def __call__(self, x, layout, context):
        def run(x):
            self.calls += 1
            return self.block(x, layout, context)

        return tf.recompute_grad(run)(x)


def test_a_recomputed_block_with_dropout_has_the_gradient_of_the_plain_one():
    with building("float32", 0):
        encoder = ConformerEncoder(8, width=8, blocks=2, heads=2, kernel_size=3, dropout=0.3)
    weights = [weight.value for weight in encoder.trainable_weights]
    features = Padded(tf.random.stateless_normal([2, 20, 8], [0, 1]), tf.constant([20, 13]))

    def gradients(step):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(encoder(features, Context(training=True, step=step)).zeroed()))
        return np.concatenate([np.ravel(each) for each in tape.gradient(loss, weights)])

    plain, other_masks = gradients(1), gradients(2)
    encoder.blocks = [Recomputed(block) for block in encoder.blocks]
    np.testing.assert_allclose(gradients(1), plain, atol=1e-5)
    assert [block.calls for block in encoder.blocks] == [2, 2] and np.abs(plain - other_masks).max() > 0.1


@pytest.mark.parametrize(
    ("part", "message"), [(lambda x, context: dropout(x, 0.5, context), "had returned"), (Mask("a"), "several times")]
)
def test_a_recomputation_whose_masks_cannot_be_told_is_refused(part, message):
    def twice(context):
        recomputed = tf.recompute_grad(lambda x: part(x, context))
        return recomputed(recomputed(ONES))

    with tf.GradientTape() as tape:
        tape.watch(ONES)
        output = Calling(twice)(Context(training=True))
    with pytest.raises(ValueError, match=message):
        tape.gradient(output, ONES)


def test_a_batchs_extras_travel_with_it():
    doubled = tf.nest.map_structure(lambda x: 2 * x, Batch(1, 2, 3, 4, {"speaker": 5}))
    assert (Batch(1, 2, 3, 4).extras, doubled.keys, doubled.extras) == ({}, 8, {"speaker": 10})
