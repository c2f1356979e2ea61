"""From recordings to transcripts: cut into clips, batched by length, decoded, and put together again in order."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rnnt.data.plan import batches_by_length
from rnnt.decoding.backend import Engine
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.hotwords import HotwordTables
from rnnt.decoding.transcript import Timeline, Transcript, Word, assemble_words, best_continuations
from rnnt.errors import UserError
from rnnt.inference.recording import Clip, Recording
from rnnt.inference.stream import Stream, feed_together
from rnnt.scoring.wer import Alternative

_POOLED_BATCHES = 8  # So much audio is held, and sorted by length, at a time.


class Segment(NamedTuple):
    """The words of a stretch of a recording that was decoded in one piece. Times are in seconds."""

    start: float
    end: float
    words: Sequence[Word]


@dataclasses.dataclass
class Recognition:
    """What has been recognised of one recording.

    Attributes:
        seconds: The recording's length.
        is_long: Whether it is longer than a segment may be.
        error: Why it could not be read, if so.
    """

    seconds: float = 0.0
    is_long: bool = False
    segments: list[Segment] = dataclasses.field(default_factory=list)
    nbest: Sequence[Alternative] = ()
    error: UserError | None = None

    def transcript(self) -> Transcript | UserError:
        """Returns the whole recording's transcript, or the error."""
        return self.error or Transcript.of((word for segment in self.segments for word in segment.words), self.nbest)


_Pool = list[tuple[Recognition, Clip]]


def recognize(
    engine: Engine,
    recordings: Iterable[Recording | UserError],
    as_stream: bool,
    segment_seconds: float,
    hotwords: HotwordTables | None = None,
) -> Iterator[Recognition]:
    """Recognises recordings of any number and length in bounded memory, and yields each once it is complete.

    Args:
        recordings: An error stands for a recording that could not be opened.
        as_stream: Whether a long recording goes through a `Stream` whole, rather than being cut.
        segment_seconds: The longest clip that suits the model.
        hotwords: By default the engine's.
    """

    def new_stream() -> Stream:
        return Stream(engine, engine.sample_rate, hotwords, segment_seconds=segment_seconds)

    def decode(pool: _Pool) -> None:
        if engine.slides:
            _stream_pool(engine, pool, new_stream)
        else:
            _decode_pool(engine, pool, hotwords)

    waiting: collections.deque[Recognition] = collections.deque()
    pool: _Pool = []
    pooled, room = 0, _POOLED_BATCHES * engine.batch_seconds * engine.sample_rate
    for recording in recordings:
        waiting.append(result := Recognition(nbest=[Alternative("", 0.0)] if engine.nbest else ()))
        for clip in _clips(recording, result, new_stream if as_stream else None):
            pool.append((result, clip))
            pooled += len(clip.samples)
            if pooled >= room:
                decode(pool)
                pool, pooled = [], 0
        while waiting and not (pool and pool[0][0] is waiting[0]):
            yield waiting.popleft()
    decode(pool)
    yield from waiting


def decode_clips(
    engine: Engine, clips: Sequence[Clip], hotwords: HotwordTables | None = None
) -> list[list[Hypothesis]]:
    """Decodes clips in batches of similar length. Returns the hypotheses of each, in the order given."""
    seconds = np.array([len(clip.samples) / engine.sample_rate for clip in clips])
    decoded: dict[int, list[Hypothesis]] = {}
    for rows in batches_by_length(seconds, engine.batch_seconds):
        ranked = engine.decode([clips[row].samples for row in rows], hotwords)
        decoded.update(zip(rows.tolist(), ranked, strict=True))
    return [decoded[row] for row in range(len(clips))]


def timeline_of(engine: Engine, clip: Clip) -> Timeline:
    """Returns where the clip's encoder frames lie in its recording."""
    rate = engine.sample_rate
    return Timeline(engine.frame_seconds, clip.start / rate, (clip.start + len(clip.samples)) / rate)


def _clips(
    recording: Recording | UserError, result: Recognition, new_stream: Callable[[], Stream] | None
) -> Iterator[Clip]:
    """The clips to decode. An error goes into `result` instead, and so do the words of a stream."""
    if isinstance(recording, UserError):
        result.error = recording
        return
    result.seconds, result.is_long = recording.seconds, recording.is_long
    try:
        if recording.is_long and new_stream:
            stream = new_stream()
            for block in recording.blocks():
                stream.feed(block)
            transcript = stream.finish()
            result.segments, result.nbest = [Segment(0.0, recording.seconds, transcript.words)], transcript.nbest
        else:
            yield from recording.clips()
    except UserError as error:
        result.error = error


def _decode_pool(engine: Engine, pool: _Pool, hotwords: HotwordTables | None) -> None:
    for (result, clip), ranked in zip(pool, decode_clips(engine, [clip for _, clip in pool], hotwords), strict=True):
        timeline = timeline_of(engine, clip)
        words = assemble_words(engine.tokenizer, ranked[0], timeline)
        result.segments.append(Segment(timeline.start, timeline.end, words))
        if engine.nbest:
            texts = [Alternative(engine.tokenizer.decode(each.tokens), each.score) for each in ranked]
            result.nbest = best_continuations(result.nbest, texts, engine.nbest)


def _stream_pool(engine: Engine, pool: _Pool, new_stream: Callable[[], Stream]) -> None:
    """Gives each clip a stream of its own."""
    blocks = {new_stream(): clip.samples for _, clip in pool}
    feed_together(blocks)
    for (result, clip), found in zip(pool, feed_together(dict.fromkeys(blocks)).values(), strict=True):
        _, start, end = timeline_of(engine, clip)
        words = [
            dataclasses.replace(x, start=round(start + x.start, 3), end=round(start + x.end, 3)) for x in found.words
        ]
        result.segments.append(Segment(start, end, words))
        if engine.nbest:
            result.nbest = best_continuations(result.nbest, found.nbest, engine.nbest)
