"""A trie of token sequences with suffix links: the automaton behind both n-gram models and hotwords.

Its state is the longest end of the text that it holds. It is built with NumPy, and `Edges` walks it in the graph.
"""

from collections.abc import Sequence

import numpy as np

ROOT, ABSENT = 0, -1


class Trie:
    """Nodes are numbered by length, then by parent, then by token. Every single token has one: its id plus 1.

    So a node's children have consecutive numbers, and of two ends of a text the longer has the higher number.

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
        trie, lengths = cls(vocabulary), np.array([len(sequence) for sequence in sequences], np.int64)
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
        self.keys, self.suffixes = np.concatenate([self.keys, keys]), np.concatenate([self.suffixes, suffixes])
        return nodes

    def step(self, nodes: np.ndarray, tokens: np.ndarray | int) -> np.ndarray:
        """The state after each of [N] nodes and its token."""
        after, tokens = np.full(len(nodes), ABSENT), np.broadcast_to(tokens, nodes.shape)
        missing = np.arange(len(nodes))
        while missing.size:
            after[missing] = found = self.child(nodes, tokens[missing])
            missing, nodes = missing[found == ABSENT], self.suffixes[nodes[found == ABSENT]]
        return after

    def sum_over_suffixes(self, values: np.ndarray) -> np.ndarray:
        """For each node, the sum of `values` over it and all its suffixes but the root."""
        total, nodes = np.zeros_like(values), np.arange(len(self))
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
        order, nodes = np.argsort(keys), np.empty(len(keys), np.int64)  # In order, the searches stay in the cache.
        nodes[order] = np.minimum(np.searchsorted(self.keys, keys[order]), len(self) - 1)
        return np.where(self.keys[nodes] == keys, nodes, ABSENT)
