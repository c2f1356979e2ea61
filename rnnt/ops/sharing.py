"""Sums over the replicas in the middle of a pass, for statistics of the whole batch."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

import tensorflow as tf

_log = logging.getLogger(__name__)

_PASS: contextvars.ContextVar[tf.Graph | None] = contextvars.ContextVar("shared_pass", default=None)


@contextlib.contextmanager
def shared_pass() -> Iterator[None]:
    """In replica context, marks the tracing of a forward and backward pass that all replicas make together."""
    token = _PASS.set(tf.compat.v1.get_default_graph())
    try:
        yield
    finally:
        _PASS.reset(token)


def is_shared() -> bool:
    """Returns whether what is being traced is part of such a pass, and so may call the other functions here."""
    graph = _PASS.get()
    if graph is not None and graph is not tf.compat.v1.get_default_graph():
        _log.warning(
            "%s runs within a tf.cond, a loop or a tf.function of its own, where replicas cannot wait for each other. "
            "Each uses its own statistics there.", tf.get_current_name_scope() or "Batch norm",
        )  # fmt: skip
        return False
    return graph is not None


def replica_sum(x: tf.Tensor) -> tf.Tensor:
    """Returns the sum of `x` over all replicas of all hosts."""
    return tf.ensure_shape(tf.distribute.get_replica_context().all_reduce("SUM", x), x.shape)


def replica_rows(row: tf.Tensor) -> tf.Tensor:
    """Returns every replica's [1, D] `row`, as [replicas, D]. It is a sum, which every strategy and XLA have."""
    replica = tf.distribute.get_replica_context()
    own = tf.equal(tf.range(replica.num_replicas_in_sync), tf.cast(replica.replica_id_in_sync_group, tf.int32))
    return replica_sum(tf.where(own[:, None], row, 0.0))
