"""Steps that are traced once."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def compile_step(function: Callable, *signature: Any) -> tf.types.experimental.PolymorphicFunction:
    # TensorFlow counts a method's traces over all its instances, and would warn of retracing at the fifth runner.
    return tf.function(functools.partial(function), input_signature=signature, autograph=False)
