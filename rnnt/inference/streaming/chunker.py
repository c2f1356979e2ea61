"""A model that takes the audio of many streams a window at a time.

Each stream keeps its own state, as NumPy arrays, so any streams can share a batch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.decoding.decoder import Decoder, Hypothesis, unbatch
from rnnt.decoding.fusion.hotwords import HotwordTables
from rnnt.structs import Padded, State


class Window(NamedTuple):
    """The audio for one step of one stream.

    Attributes:
        samples: [S] a chunk with the context around it, or as much of those as there is.
        start: The samples before the chunk.
        is_last: Whether they reach the end of the audio, and all after `start` are to be recognised now.
    """

    samples: np.ndarray
    start: int
    is_last: bool
    state: State
    hotwords: HotwordTables


class ChunkLabels(NamedTuple):
    """`ChunkResults` of one stream, on the host. Greedy search has no tentative hypotheses."""

    final: Hypothesis
    tentative: Sequence[Hypothesis] = ()


class Chunker(NamedTuple):
    """A model's streaming form. Its sizes are in samples.

    Attributes:
        advance: A chunk.
        after: The context that a chunk waits for.
        step: From windows to each one's labels and next state. The labels' frames count from the chunk's start.
        delay: How long after the end of the audio windows, then empty, still give frames.
        before: The most context before a chunk. None for a model that remembers it in its state.
        check_search: Raises a `UserError` if `step` cannot search with these hotwords.
    """

    advance: int
    after: int
    initial_state: State
    step: Callable[[Sequence[Window]], list[tuple[ChunkLabels, State]]]
    delay: int = 0
    before: int | None = None
    check_search: Callable[[HotwordTables], None] = lambda _: None


Encode = Callable[[Sequence[Window]], list[tuple[np.ndarray, State]]]
"""From windows, whose states are the encoder's, to each chunk's [T, D] frames and the encoder's next state."""


class ChunkSearch:
    """Searches the next frames of many streams. Those with the same hotwords make a batch.

    Args:
        frame: The [D] spec of an encoder frame.
        trace: From a graph and its signature to a traced function.
    """

    def __init__(self, decoder: Decoder, frame: tf.TensorSpec, vocabulary: int, trace: Callable[..., Callable]) -> None:
        first = trace(lambda: decoder.initial_search_state(HotwordTables.empty(vocabulary)))()
        frames = Padded(tf.TensorSpec([None, None, *frame.shape], frame.dtype), tf.TensorSpec([None], tf.int32))
        self._search = trace(decoder.search_chunk, frames, batch_spec(first), HotwordTables.spec(vocabulary))
        self._initial_state = on_host(first)

    def after(
        self, encode: Encode, encoder_state: State, advance: int, after: int, delay: int = 0, before: int | None = None
    ) -> Chunker:
        """Returns the chunker that searches what `encode` gives, with its first state and the sizes of `Chunker`."""
        step = functools.partial(self._step, encode)
        return Chunker(advance, after, (encoder_state, self._initial_state), step, delay, before)

    def _step(self, encode: Encode, windows: Sequence[Window]) -> list[tuple[ChunkLabels, State]]:
        frames, encoder_states = zip(*encode([each._replace(state=each.state[0]) for each in windows]), strict=True)
        batches: dict[int, list[int]] = {}
        for row, window in enumerate(windows):
            batches.setdefault(id(window.hotwords), []).append(row)
        found: dict[int, tuple[ChunkLabels, State]] = {}
        for rows in batches.values():
            lengths = np.array([len(frames[row]) for row in rows], np.int32)
            values = _concatenated(*(frames[row][None] for row in rows), least=1)
            state = stack([windows[row].state[1] for row in rows])
            results, state = self._search(Padded(values, lengths), state, windows[rows[0]].hotwords)
            by_row = zip(
                rows, unstack(state, len(rows)), *map(unbatch, (results.final, *results.tentative)), strict=True
            )
            for row, after, (final,), *tentative in by_row:
                found[row] = ChunkLabels(final, *tentative), (encoder_states[row], after)
        return [found[row] for row in range(len(windows))]


def on_host(state: State) -> State:
    """Returns a nest of tensors as arrays."""
    return tf.nest.map_structure(np.asarray, state)


def batch_spec(initial: State, growing: bool = True) -> State:
    """Returns the signature of all batches of states that follow one stream's first.

    Args:
        growing: Whether its axes of size 0 may grow.
    """

    def spec(x: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, *(None if growing and not size else size for size in x.shape[1:])], x.dtype)

    return tf.nest.map_structure(spec, initial)


def stack(states: Sequence[State]) -> State:
    """Makes one batch of the states of several streams."""
    return states[0] if len(states) == 1 else tf.nest.map_structure(_concatenated, *states)


def unstack(state: State, count: int) -> list[State]:
    """Undoes `stack`. The parts are copies, or a stream that pauses would keep its whole batch alive."""
    if count == 1:
        return [on_host(state)]
    leaves = (np.split(np.asarray(leaf), count) for leaf in tf.nest.flatten(state))
    return [tf.nest.pack_sequence_as(state, [x.copy() for x in parts]) for parts in zip(*leaves, strict=True)]


def _concatenated(*arrays: np.ndarray, least: int = 0) -> np.ndarray:
    """Along the first axis. Zeros fill the others up to the same size, which is at least `least`."""
    shapes = {array.shape[1:] for array in arrays}
    shape = tuple(max(*sizes, least) for sizes in zip(*shapes, strict=True))
    if shapes != {shape}:
        arrays = tuple(np.pad(x, [(0, 0), *((0, n) for n in np.subtract(shape, x.shape[1:]))]) for x in arrays)
    return np.concatenate(arrays)
