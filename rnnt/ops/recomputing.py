"""A function whose intermediate results are not kept for the backward pass, but computed again."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from rnnt.ops.gradients import custom_gradient


def recomputed(layer: keras.layers.Layer, forward: Callable, again: Callable, arguments: tuple) -> Any:
    """Calls `forward(*arguments)`, and takes its gradient from `again(*arguments)` in the backward pass.

    Unlike `tf.recompute_grad`, it differentiates no frozen weight, and lets statistics change only in the first call.

    Args:
        layer: Holds every variable that the two functions use.
        forward: Returns a nest of tensors.
        again: Must compute the same.
        arguments: A nest. Its floating-point tensors get gradients.
    """
    leaves = tf.nest.flatten(arguments)
    places = _floats_among(leaves)
    trained = layer.trainable_weights
    others = [(each, tf.convert_to_tensor(each)) for each in layer.variables if not each.trainable]
    outputs = forward(*arguments)
    results = tf.nest.flatten(outputs)
    differentiable = _floats_among(results)

    @custom_gradient
    def attached(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Callable]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
            dense = [tf.convert_to_tensor(each) for each in upstream]
            values = [_after(inputs[0], dense[0]), *map(tf.identity, inputs[1:])]
            mapping = [*others, *zip(trained, values[len(places) :], strict=True)]
            with keras.StatelessScope(mapping, initialize_variables=False):
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(values)
                    repeated = tf.nest.flatten(again(*_replaced(arguments, places, values)))
                return tape.gradient([repeated[place] for place in differentiable], values, dense)

        return [tf.stop_gradient(results[place]) for place in differentiable], gradient

    inputs = *(leaves[place] for place in places), *map(tf.convert_to_tensor, trained)
    return _replaced(outputs, differentiable, tf.nest.flatten(attached(*inputs))) if inputs else outputs


def _floats_among(leaves: list) -> list[int]:
    return [place for place, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]


def _replaced(nest: Any, places: list[int], values: list[tf.Tensor]) -> Any:
    new = dict(zip(places, values, strict=False))
    return tf.nest.pack_sequence_as(nest, [new.get(place, leaf) for place, leaf in enumerate(tf.nest.flatten(nest))])


def _after(x: tf.Tensor, earlier: tf.Tensor) -> tf.Tensor:
    """`x`, once `earlier` exists. Compilers drop a control dependency, and then share the two passes' results."""
    sample = tf.cast(tf.reduce_sum(tf.reshape(earlier, [-1])[:1]), x.dtype)
    return x + tf.where(tf.math.is_nan(sample), sample, tf.zeros_like(sample))
