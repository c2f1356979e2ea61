"""Hand-written gradients that do not outlive their graph."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def custom_gradient(function: Callable[..., tuple[Any, Callable]]) -> Callable:
    """A `tf.custom_gradient` that lets its graph be freed.

    TensorFlow's own keeps each traced gradient function in a global registry, and with it the graph and every weight
    that the graph reads. Here the graph owns the gradient function, and the registry gets a weak reference.

    Args:
        function: From tensors to its outputs and a function from their gradients to those of the inputs.

    Returns:
        A function from the same tensors to the outputs.
    """

    @functools.wraps(function)
    def released(*inputs: tf.Tensor) -> tuple[Any, Callable]:
        outputs, gradient = function(*inputs)
        if tf.executing_eagerly():
            return outputs, gradient
        graph = tf.compat.v1.get_default_graph()
        graph._rnnt_gradients = [*getattr(graph, "_rnnt_gradients", ()), gradient]
        weak = weakref.proxy(gradient)
        return outputs, lambda *upstream: weak(*upstream)

    return tf.custom_gradient(released)
