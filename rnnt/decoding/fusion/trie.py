"""A trie of token sequences with suffix links: the automaton behind both n-gram models and hotwords.

Its state is the longest end of the text that it holds. Built with NumPy, it is walked in the graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

ROOT, ABSENT = 0, -1


class Trie:
    """Nodes are numbered by length, then by parent, then by token. Every single token has one: its id plus 1.

    So a node's children have consecutive numbers, and of two ends of a text the longer has the higher number.

    Attributes:
        suffixes: For each node, the node of its longest proper suffix.
    """

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.suffixes = np.full(vocabulary + 1, ROOT)
        self._keys = np.arange(-1, vocabulary)  # parent * vocabulary + token, in rising order

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], vocabulary: int) -> tuple["Trie", np.ndarray]:
        """The trie of `sequences`, none of them empty, and the last node of each."""
        trie, lengths = cls(vocabulary), np.array([len(sequence) for sequence in sequences], np.int64)
        nodes = np.array([sequence[0] + 1 for sequence in sequences], np.int64)
        for position in range(1, lengths.max(initial=0)):
            rows = np.flatnonzero(lengths > position)
            nodes[rows] = trie.grow(nodes[rows], np.array([sequences[row][position] for row in rows.tolist()]))
        return trie, nodes

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def parents(self) -> np.ndarray:
        return np.maximum(self._keys // self.vocabulary, ROOT)

    @property
    def tokens(self) -> np.ndarray:
        """The last token of each node."""
        return self._keys % self.vocabulary

    def find(self, sequences: np.ndarray) -> np.ndarray:
        """The node of each of [N, length] sequences, or ABSENT."""
        nodes = np.full(len(sequences), ROOT)
        for tokens in sequences.T:
            nodes = np.where(nodes == ABSENT, ABSENT, self.child(nodes, tokens))
        return nodes

    def grow(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Adds all nodes of the next length, each a token after a parent, and returns their numbers."""
        keys, places = np.unique(parents * self.vocabulary + tokens, return_inverse=True)
        parents, tokens = np.divmod(keys, self.vocabulary)
        suffixes = self.step(self.suffixes[parents], tokens)
        nodes = len(self) + places
        self._keys, self.suffixes = np.concatenate([self._keys, keys]), np.concatenate([self.suffixes, suffixes])
        return nodes

    def step(self, nodes: np.ndarray, tokens: np.ndarray | int) -> np.ndarray:
        """The state after each of [N] nodes and its token."""
        after, tokens = np.full(len(nodes), ABSENT), np.broadcast_to(tokens, nodes.shape)
        while (missing := after == ABSENT).any():
            after[missing] = self.child(nodes[missing], tokens[missing])
            nodes = self.suffixes[nodes]
        return after

    def sum_over_suffixes(self, values: np.ndarray) -> np.ndarray:
        """For each node, the sum of `values` over it and all its suffixes but the root."""
        total, nodes = np.zeros_like(values), np.arange(len(self))
        while nodes.any():
            total += np.where(nodes == ROOT, 0, values[nodes])
            nodes = self.suffixes[nodes]
        return total

    def child(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """The node of each of [N] parents with its token after it, or ABSENT."""
        keys = parents * self.vocabulary + tokens
        nodes = np.minimum(np.searchsorted(self._keys, keys), len(self) - 1)
        return np.where(self._keys[nodes] == keys, nodes, ABSENT)


class Edges(NamedTuple):
    """E ways from a node of a trie to one below it, each with one of L labels. None leaves the root."""

    sources: np.ndarray
    """[E] nodes"""
    labels: np.ndarray
    """[E]"""
    targets: np.ndarray
    """[E] nodes"""
    defaults: np.ndarray
    """[L] where each label leads from the root"""


class Transitions:
    """A finished trie as tensors. A step costs as much as the states have edges, however large the trie is.

    Args:
        trie: Gives each node's suffixes.
        edges: By default the trie's own, whose labels are its tokens.
    """

    def __init__(self, trie: Trie, edges: Edges | None = None) -> None:
        if edges is None:
            singles, longer = np.split(np.arange(1, len(trie)), [trie.vocabulary])
            edges = Edges(trie.parents[longer], trie.tokens[longer], longer, singles)
        self._depth = int(trie.sum_over_suffixes(np.ones(len(trie), np.int32)).max())
        order = np.argsort(edges.sources, kind="stable")
        first_edge = np.searchsorted(edges.sources[order], np.arange(len(trie) + 1))
        tables = first_edge, edges.labels[order], edges.targets[order], edges.defaults, trie.suffixes
        self._first_edge, self._labels, self._targets, self._defaults, self._suffixes = (
            tf.constant(table, tf.int32) for table in tables
        )

    def __call__(self, states: tf.Tensor) -> tf.Tensor:
        """From [N] nodes to the [N, L] node after each label."""
        chain = [states]
        while len(chain) < self._depth:
            chain.append(tf.gather(self._suffixes, chain[-1]))
        ends = tf.reshape(tf.stack(chain, 1), [-1])
        starts, stops = tf.gather(self._first_edge, ends), tf.gather(self._first_edge, ends + 1)
        edges = tf.ragged.range(starts, stops, row_splits_dtype=tf.int32)
        places = tf.stack([edges.value_rowids() // self._depth, tf.gather(self._labels, edges.values)], 1)
        from_root = tf.zeros_like(states)[:, None] + self._defaults
        return tf.tensor_scatter_nd_max(from_root, places, tf.gather(self._targets, edges.values))
