"""The edges of a finished trie as tensors, for a search to follow in the graph."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.decoding.fusion.trie import ROOT
from rnnt.ops.placement import device_type, under_xla


class Edges(NamedTuple):
    """E ways from a node of a trie to one below it, each with one of L labels. All tensors are int64."""

    keys: tf.Tensor
    """[E + 1] source * L + label, in rising order, and then a number above them all. None leaves the root."""
    targets: tf.Tensor | None
    """[E + 1] nodes. Without it, they follow on from the last of the `defaults`, in the order of the keys."""
    defaults: tf.Tensor
    """[L] where each label leads from the root"""

    @classmethod
    def of(cls, keys: np.ndarray, targets: np.ndarray | None, defaults: np.ndarray) -> "Edges":
        """Takes the [E] sorted keys, their [E] targets and the [L] defaults."""
        return cls(
            tf.constant(np.append(keys, np.iinfo(np.int64).max)),
            None if targets is None else tf.constant(np.append(targets, ROOT), tf.int64),
            tf.constant(defaults, tf.int64),
        )

    def follow(self, suffixes: tf.Tensor) -> tf.Tensor:
        """Finds where each label leads from the longest end of a text that has an edge with it.

        Args:
            suffixes: [N, D] each text's node and those of all its ends, filled up with the root.

        Returns:
            [N, L] nodes.
        """
        count = tf.cast(tf.size(self.defaults), tf.int64)
        if device_type() == "CPU" and not under_xla():
            return self._by_listing(suffixes * count, count)
        return self._by_lookup(suffixes * count)

    def _by_listing(self, first_keys: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Costs as much as the nodes have edges. That number is known only on the way, which would stop a GPU."""
        flat = tf.reshape(first_keys, [-1])
        edges = tf.ragged.range(self._find(flat), self._find(flat + count))
        rows = edges.value_rowids() // tf.shape(first_keys, tf.int64)[1]
        places = tf.stack([rows, tf.gather(self.keys, edges.values) % count], 1)
        from_root = tf.zeros_like(first_keys[:, :1]) + self.defaults
        return tf.tensor_scatter_nd_max(from_root, places, self._targets_of(edges.values))

    def _by_lookup(self, first_keys: tf.Tensor) -> tf.Tensor:
        """A binary search for every label, all at once."""
        wanted = first_keys[..., None] + tf.cast(tf.range(tf.size(self.defaults)), tf.int64)
        edges = self._find(wanted)
        targets = tf.where(tf.equal(tf.gather(self.keys, edges), wanted), self._targets_of(edges), self.defaults)
        return tf.reduce_max(targets, 1)

    def _find(self, keys: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.searchsorted(self.keys, tf.reshape(keys, [-1]), out_type=tf.int64), tf.shape(keys))

    def _targets_of(self, edges: tf.Tensor) -> tf.Tensor:
        return edges + self.defaults[-1] + 1 if self.targets is None else tf.gather(self.targets, edges)
