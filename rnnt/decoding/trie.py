"""A trie of token sequences with suffix links (Aho-Corasick): the automaton behind both n-gram models and hotwords.

Its state is the longest suffix of the text that it holds. It is built with NumPy, and `Edges` walks it in the graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.ops.devices import device_type, under_xla

ROOT = 0
ABSENT = -1


class Trie:
    """Nodes are numbered by length, then by parent, then by token. Every single token has one: its id plus 1.

    So a node's children have consecutive numbers, and of two suffixes of a text the longer has the higher number.

    Attributes:
        keys: For each node, its parent * vocabulary + its token. They rise.
        suffixes: For each node, the node of its longest proper suffix.
    """

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.suffixes = np.full(vocabulary + 1, ROOT)
        self.keys = np.arange(-1, vocabulary)

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], vocabulary: int) -> tuple["Trie", np.ndarray]:
        """The trie of `sequences`, none of them empty, and the last node of each."""
        trie = cls(vocabulary)
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        nodes = np.array([sequence[0] + 1 for sequence in sequences], np.int64)
        for position in range(1, lengths.max(initial=0)):
            rows = np.flatnonzero(lengths > position)
            nodes[rows] = trie.grow(nodes[rows], np.array([sequences[row][position] for row in rows.tolist()]))
        return trie, nodes

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def parents(self) -> np.ndarray:
        return np.maximum(self.keys // self.vocabulary, ROOT)

    @property
    def tokens(self) -> np.ndarray:
        """The last token of each node."""
        return self.keys % self.vocabulary

    def grow(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Adds all nodes of the next length, each a token after a parent, and returns their numbers."""
        keys, places = np.unique(parents * self.vocabulary + tokens, return_inverse=True)
        parents, tokens = np.divmod(keys, self.vocabulary)
        suffixes = self.step(self.suffixes[parents], tokens)
        nodes = len(self) + places
        self.keys = np.concatenate([self.keys, keys])
        self.suffixes = np.concatenate([self.suffixes, suffixes])
        return nodes

    def step(self, nodes: np.ndarray, tokens: np.ndarray | int) -> np.ndarray:
        """The state after each of [N] nodes and its token."""
        after = np.full(len(nodes), ABSENT)
        tokens = np.broadcast_to(tokens, nodes.shape)
        missing = np.arange(len(nodes))
        while missing.size:
            found = self.child(nodes, tokens[missing])
            after[missing] = found
            missing = missing[found == ABSENT]
            nodes = self.suffixes[nodes[found == ABSENT]]
        return after

    def sum_over_suffixes(self, values: np.ndarray) -> np.ndarray:
        """For each node, the sum of `values` over it and all its suffixes but the root."""
        total = np.zeros_like(values)
        nodes = np.arange(len(self))
        total[1:] = values[1:]
        while (nodes := self.suffixes[nodes]).any():
            total += np.where(nodes == ROOT, 0, values[nodes])
        return total

    def all_suffixes(self) -> np.ndarray:
        """[nodes, D] each node and then its suffixes, filled up with the root."""
        chain = [np.arange(len(self))]
        while (shorter := self.suffixes[chain[-1]]).any():
            chain.append(shorter)
        return np.stack(chain, 1)

    def child(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """The node of each of [N] parents with its token after it, or ABSENT."""
        keys = parents * self.vocabulary + tokens
        # In order, the searches stay in the cache.
        order = np.argsort(keys)
        nodes = np.empty(len(keys), np.int64)
        nodes[order] = np.minimum(np.searchsorted(self.keys, keys[order]), len(self) - 1)
        return np.where(self.keys[nodes] == keys, nodes, ABSENT)


class Edges(NamedTuple):
    """E edges from a node of a trie to one below it, each with one of L labels. All tensors are int64."""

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
        """Finds where each label leads from the longest suffix of a text that has an edge with it.

        Args:
            suffixes: [N, D] each text's node and those of all its suffixes, filled up with the root.

        Returns:
            [N, L] nodes.
        """
        count = tf.cast(tf.size(self.defaults), tf.int64)
        if device_type() == "CPU" and not under_xla():
            return self._by_listing(suffixes * count, count)
        return self._by_lookup(suffixes * count)

    def _by_listing(self, first_keys: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Costs as much as the nodes have edges. That number is dynamic, so a GPU would wait for the host."""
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
