"""Streams with a model that needs its audio whole: each chunk is encoded anew, with some context on either side."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from rnnt.data.text import is_pretrained
from rnnt.decoding import SearchOptions, pauses
from rnnt.inference.engine import Engine
from rnnt.inference.streaming.chunker import Chunker, ChunkSearch, Window
from rnnt.structs import State

_log = logging.getLogger(__name__)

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
            is_noise = pretrained and pauses.is_steady(window.samples, sample_rate)  # It would make words up.
            count = 0 if is_noise else None if window.is_last else chunk
            chunks.append((frames[window.start // frame :][:count], ()))
        return chunks

    return search.after(encode_chunks, (), advance=chunk * frame, after=right * frame, before=left * frame)
