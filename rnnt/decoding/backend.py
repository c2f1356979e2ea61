"""What a recognizer needs of a model, be that a checkpoint or an export.

Each stream keeps its own state, as NumPy arrays, so any streams can share a batch.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from rnnt.data.audio import vad
from rnnt.data.text import is_pretrained
from rnnt.data.tokenizers import Tokenizer
from rnnt.decoding import SearchOptions
from rnnt.decoding.decoder import CallHotwords, Decoder, Hypothesis, unbatch
from rnnt.decoding.hotwords import HotwordTables
from rnnt.structs import Padded, State

_log = logging.getLogger(__name__)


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


class Engine(Protocol):
    """A compiled `Decoder`, from samples to tokens.

    Attributes:
        frame_seconds: The time between two encoder frames.
        batch_seconds: The most padded audio in one call of `decode`.
        decodes_as_stream: Whether `decode` finds the same as `chunker`, which needs no cuts in a long recording.
        slides: Whether a sliding window was asked for, so that short recordings too must go through `chunker`.
        nbest: How many hypotheses the user asked for, if any.
        hotwords: Makes the tables that `decode` and a stream take. Without any, they use its default.
    """

    tokenizer: Tokenizer
    sample_rate: int
    frame_seconds: float
    batch_seconds: float
    decodes_as_stream: bool
    slides: bool
    nbest: int | None
    hotwords: CallHotwords

    def segment_seconds(self) -> float:
        """Returns the length of the longest clip that suits the model."""

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        """Decodes [samples] float32 clips as one batch. Returns the hypotheses of each, best first."""

    def chunker(self) -> Chunker:
        """Returns the model's streaming form, or raises a `UserError` that says why it has none."""


_LEFT_MS, _CHUNK_MS, _RIGHT_MS = 10_000.0, 2000.0, 2000.0


def asks_for_window(options: SearchOptions, can_stream: bool) -> bool:
    """Whether the options describe a sliding window, and not the attention chunk of a model that streams by itself."""
    has_context = options.left_context_ms is not None or options.right_context_ms is not None
    return has_context or (options.chunk_ms is not None and not can_stream)


def sliding_chunker(
    engine: Engine,
    encode: Callable[[Sequence[np.ndarray]], list[np.ndarray]],
    search: ChunkSearch,
    options: SearchOptions,
) -> Chunker:
    """Returns the streaming form of an offline model, and logs its window, which is made of whole encoder frames.

    Args:
        encode: From [S] clips to the [T, D] frames of each.
    """
    sample_rate, frame_seconds, pretrained = engine.sample_rate, engine.frame_seconds, is_pretrained(engine.tokenizer)
    chunk_ms = options.chunk_ms or _CHUNK_MS
    right_ms = _RIGHT_MS if options.right_context_ms is None else options.right_context_ms
    left_ms = options.left_context_ms
    if left_ms is None:
        left_ms = min(_LEFT_MS, max(1000 * engine.segment_seconds() - chunk_ms - right_ms, _CHUNK_MS))
    left, chunk, right = (round(ms / 1000 / frame_seconds) for ms in (left_ms, chunk_ms, right_ms))
    chunk, frame = max(chunk, 1), round(frame_seconds * sample_rate)
    _log.info(
        "The model streams by a sliding window: --left_context_ms=%g --chunk_ms=%g --right_context_ms=%g.",
        *(round(1000 * frame_seconds * frames, 3) for frames in (left, chunk, right)),
    )

    def encode_chunks(windows: Sequence[Window]) -> list[tuple[np.ndarray, State]]:
        chunks = []
        for window, frames in zip(windows, encode([window.samples for window in windows]), strict=True):
            is_noise = pretrained and vad.is_steady(window.samples, sample_rate)  # It would make words up.
            count = 0 if is_noise else None if window.is_last else chunk
            chunks.append((frames[window.start // frame :][:count], ()))
        return chunks

    return search.after(encode_chunks, (), advance=chunk * frame, after=right * frame, before=left * frame)
