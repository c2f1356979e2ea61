"""Where the ops that are being traced will run, for code that has one form for a CPU and another for an accelerator."""

import tensorflow as tf


def device_type() -> str:
    """Returns "CPU", "GPU" or "TPU": the device in scope, or else the one that TensorFlow would choose."""
    name = "" if tf.executing_eagerly() else tf.constant(0).device
    if not tf.DeviceSpec.from_string(name).device_type:
        with tf.init_scope():  # A function's graph does not show the device scope in which it is called.
            name = tf.identity(0.0).device
    return _type_of(name)


def under_xla() -> bool:
    """Returns whether XLA will compile what is being traced, as with `jit_compile` or on a TPU."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def _type_of(name: str) -> str:
    return tf.DeviceSpec.from_string(name).device_type.removesuffix("_REPLICATED_CORE")
