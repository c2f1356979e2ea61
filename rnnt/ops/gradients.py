"""Hand-written gradients that do not outlive their graph."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def custom_gradient(function: Callable[..., tuple[Any, Callable]]) -> Callable:
    """`tf.custom_gradient` keeps each traced gradient for ever, and with it the graph and every weight that it reads.

    Here the graph owns the gradient, and TensorFlow's registry gets a weak reference.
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
