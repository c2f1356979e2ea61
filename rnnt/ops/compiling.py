"""Steps that are traced once."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def compile_step(function: Callable, *signature: Any) -> tf.types.experimental.PolymorphicFunction:
    # TensorFlow counts a method's traces over all its instances, and would warn of retracing at the fifth runner.
    """Wraps a step in a `tf.function` that is traced once, whatever shapes it is called with.

    Args:
        function: It must use TensorFlow's control flow itself, since AutoGraph is off.
        *signature: A nest of `tf.TensorSpec`s for each of its arguments.
    """
    return tf.function(functools.partial(function), input_signature=signature, autograph=False)
