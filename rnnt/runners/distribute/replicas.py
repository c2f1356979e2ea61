"""Between plain values on a host and values on its replicas. No `PerReplica` value goes further than a runner."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# A TPU then compiles for each shape that it is given, rather than padding to a bound of its own.
_OPTIONS = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)


def local_count(strategy: tf.distribute.Strategy) -> int:
    """How many replicas this process feeds."""
    return len(strategy.extended.worker_devices) if strategy.num_replicas_in_sync > 1 else 1


def run(strategy: tf.distribute.Strategy, function: Callable, *shared: Any, each: Sequence | None = None) -> tuple:
    """Calls `function` in replica context, with an element of `each` first if given. Returns each local result."""
    if each is not None:
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: each[context.replica_id_in_sync_group % len(each)]
        )
        shared = (spread, *shared)
    function = tf.autograph.experimental.do_not_convert(function)
    return strategy.experimental_local_results(strategy.run(function, shared, options=_OPTIONS))
