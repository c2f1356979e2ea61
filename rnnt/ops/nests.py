"""What the searches do to their loop state, a nest of batch-first tensors."""

import tensorflow as tf

from rnnt.structs import State


def choose_rows(rows: tf.Tensor, chosen: State, others: State) -> State:
    """From two nests of batch-first tensors, the first's values in the [B] `rows`."""
    return tf.nest.map_structure(
        lambda a, b: tf.where(tf.reshape(rows, [-1] + [1] * (len(b.shape) - 1)), a, b), chosen, others
    )


def shaped_like(new: State, old: State) -> State:
    """Loop variables must keep their static shapes."""
    return tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), new, old)
