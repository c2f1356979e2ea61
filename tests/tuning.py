"""Settings that make the tests faster. Their models are tiny, so the time goes into importing, tracing and compiling.

Importing this module imports no TensorFlow. `support.run(..., fresh=True)` runs a command without these settings.
"""

import gc
import os

USERS_ENVIRONMENT = dict(os.environ)
"""As it was before the tests set anything."""

# XLA optimises the graph as usual, but makes its machine code the quick way.
_XLA_FLAGS = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters,"  # They run MLIR's passes for every kernel.
    "xla_cpu_small_while_loop_byte_threshold=0 "  # So that tools.gpu_counts sees each turn of a loop.
    "--xla_backend_optimization_level=0 "
    "--xla_cpu_parallel_codegen_split_count=1"
)


def before_importing_tensorflow():
    os.environ.setdefault("XLA_FLAGS", _XLA_FLAGS)  # So `XLA_FLAGS= make test` compiles as the product does.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # Each core has a test process of its own.
    gc.disable()


def after_importing_tensorflow():
    import keras
    import tensorflow as tf
    from tensorflow.python.util import tf_stack  # noqa: TID251

    gc.freeze()  # No collection needs to visit what the imports made.
    gc.set_threshold(10_000)
    gc.enable()
    tf.debugging.disable_traceback_filtering()  # It wraps every op's call, to shorten tracebacks.
    keras.config.disable_traceback_filtering()
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack  # Recording where each op was made is a tenth of tracing.
