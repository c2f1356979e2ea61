"""Runs a stack of layers, and traces those that are alike only once.

A deep encoder is mostly copies of one block, and tracing, differentiating and optimising each copy takes most of the
time before a first update. On a CPU the copies become calls of one function of the weights. An accelerator gets the
plain graph, which its compiler and its scheduler see whole.
"""

import dataclasses
import inspect
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from rnnt.module import Module, is_frozen, layers_within
from rnnt.ops.placement import device_type, under_xla
from rnnt.ops.subroutines import differentiable_subroutine, subroutine
from rnnt.structs import Context

_FEWEST_LAYERS = 3  # Making a function costs about as much as tracing a layer.


def run_stack(layers: Sequence[Module], x: tf.Tensor, shared: Any, context: Context) -> tf.Tensor:
    """Passes `x` through each `layer(x, shared, context)` in turn.

    Args:
        layers: Each keeps the shape and type of `x`.
        x: The first layer's input.
        shared: A nest of tensors that need no gradient.
        context: The caller's. Each layer draws other random keys from it.
    """
    plain = tf.executing_eagerly() or under_xla() or device_type() != "CPU" or not context._scope.by_layer
    functions: dict[Hashable, Callable] = {}
    step, shard = (tf.cast(each, tf.int32) for each in (context.step, context.shard))
    for layer in layers:
        if plain or len(layers) < _FEWEST_LAYERS or (context.training and _has_moving_statistics(layer)):
            x = layer(x, shared, context)
            continue
        with tf.name_scope(layer.name):
            own_shard = tf.bitwise.bitwise_xor(shard, zlib.crc32(layer.name.encode()) >> 1)
            inputs = [x, *map(tf.convert_to_tensor, layer.variables), step, own_shard, *tf.nest.flatten(shared)]
            if (kind := _kind(layer)) not in functions:
                functions[kind] = _as_subroutine(layer, shared, context, inputs)
            x = functions[kind](*inputs)
    return x


def _as_subroutine(layer: Module, shared: Any, context: Context, examples: Sequence[tf.Tensor]) -> Callable:
    variables = layer.variables

    def call(x: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        step, shard, *leaves = others[len(variables) :]
        own = dataclasses.replace(context, step=step, shard=shard)
        own._scope = dataclasses.replace(context._scope, calls={})
        with keras.StatelessScope(list(zip(variables, others, strict=False)), initialize_variables=False):
            return tf.ensure_shape(layer(x, tf.nest.pack_sequence_as(shared, leaves), own), x.shape)

    if not context.training:
        return subroutine(call)
    return differentiable_subroutine(
        call, examples, [0, *(1 + i for i, each in enumerate(variables) if each.trainable)]
    )


def _has_moving_statistics(layer: Module) -> bool:
    return not all(variable.trainable or is_frozen(variable) for variable in layer.variables)


def _kind(layer: Module) -> Hashable:
    """Equal for layers with the same classes, settings and forms of weights. A function counts as a setting."""
    of_keras = vars(keras.layers.Layer(name="empty")).keys()

    def settings(part: keras.layers.Layer) -> tuple:
        own = ((name, value) for name, value in vars(part).items() if name not in of_keras)
        plain = (item for item in own if isinstance(item[1], int | float | str) or inspect.isroutine(item[1]))
        return type(part), part.compute_dtype, part.trainable, *plain

    forms = ((tuple(each.shape), each.dtype, each.trainable, is_frozen(each)) for each in layer.variables)
    return *map(settings, layers_within(layer)), *forms
