"""What the searches do to their loop state, a nest of batch-first tensors."""

from typing import Any

import tensorflow as tf


def choose_rows(rows: tf.Tensor, chosen: Any, others: Any) -> Any:
    """From two nests of batch-first tensors, the first's values in the [B] `rows`."""
    return tf.nest.map_structure(
        lambda a, b: tf.where(tf.reshape(rows, [-1] + [1] * (len(b.shape) - 1)), a, b), chosen, others
    )


def shaped_like(new: Any, old: Any) -> Any:
    """Loop variables must keep their static shapes."""
    return tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), new, old)
