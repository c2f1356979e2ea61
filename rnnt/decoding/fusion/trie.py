"""A trie of token sequences with suffix links: the automaton behind both n-gram models and hotwords.

Its state is the longest end of the text that it holds. Built with NumPy, it is walked in the graph.
"""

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
            nodes = np.where(nodes == ABSENT, ABSENT, self._child(nodes, tokens))
        return nodes

    def grow(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Adds all nodes of the next length, each a token after a parent, and returns their numbers."""
        keys, places = np.unique(parents * self.vocabulary + tokens, return_inverse=True)
        shorter, tokens = np.divmod(keys, self.vocabulary)
        suffixes = np.full(len(keys), ABSENT)
        while (missing := suffixes == ABSENT).any():
            shorter = self.suffixes[shorter]
            suffixes[missing] = self._child(shorter[missing], tokens[missing])
        nodes = len(self) + places
        self._keys, self.suffixes = np.concatenate([self._keys, keys]), np.concatenate([self.suffixes, suffixes])
        return nodes

    def sum_over_suffixes(self, values: np.ndarray) -> np.ndarray:
        """For each node, the sum of `values` over it and all its suffixes but the root."""
        total, nodes = np.zeros_like(values), np.arange(len(self))
        while nodes.any():
            total += np.where(nodes == ROOT, 0, values[nodes])
            nodes = self.suffixes[nodes]
        return total

    def _child(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        keys = parents * self.vocabulary + tokens
        nodes = np.minimum(np.searchsorted(self._keys, keys), len(self) - 1)
        return np.where(self._keys[nodes] == keys, nodes, ABSENT)


class Transitions:
    """A finished trie as tensors. A step costs as much as the states have children, however large the trie is."""

    def __init__(self, trie: Trie) -> None:
        self._vocabulary = trie.vocabulary
        self._depth = int(trie.sum_over_suffixes(np.ones(len(trie), np.int32)).max())
        # The root counts as childless: every step starts from its children anyway.
        first_child = np.searchsorted(trie.parents, np.maximum(np.arange(len(trie) + 1), 1))
        self._first_child, self._tokens, self._suffixes = (
            tf.constant(table, tf.int32) for table in (first_child, trie.tokens, trie.suffixes)
        )

    def __call__(self, states: tf.Tensor) -> tf.Tensor:
        """From [N] nodes to the [N, V] node after each token."""
        chain = [states]
        while len(chain) < self._depth:
            chain.append(tf.gather(self._suffixes, chain[-1]))
        ends = tf.reshape(tf.stack(chain, 1), [-1])
        starts, stops = tf.gather(self._first_child, ends), tf.gather(self._first_child, ends + 1)
        children = tf.ragged.range(starts, stops, row_splits_dtype=tf.int32)
        places = tf.stack([children.value_rowids() // self._depth, tf.gather(self._tokens, children.values)], 1)
        single_tokens = tf.zeros_like(states)[:, None] + tf.range(1, self._vocabulary + 1)
        return tf.tensor_scatter_nd_max(single_tokens, places, children.values)
