"""Where the ops that are being traced will run, for code that has one form for a CPU and another for an accelerator."""

import contextlib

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


def op_by_op_on_gpu() -> bool:
    """Returns whether a GPU will run it without XLA. Most int32 ops then run on the host."""
    return device_type() == "GPU" and not under_xla()


def has_cudnn() -> bool:
    """Returns whether what is being traced can call cuDNN."""
    return op_by_op_on_gpu() and tf.test.is_built_with_cuda()


def on_host() -> contextlib.AbstractContextManager:
    """A scope for small ops whose results the host needs, and would wait for if a GPU computed them."""
    return tf.device("CPU:0") if op_by_op_on_gpu() else contextlib.nullcontext()


def _type_of(name: str) -> str:
    return tf.DeviceSpec.from_string(name).device_type.removesuffix("_REPLICATED_CORE")
