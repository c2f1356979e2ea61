"""Many recordings of any length through an engine: batched by length, in bounded memory, and answered in order."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from rnnt.data.plan import cut
from rnnt.errors import UserError
from rnnt.inference.engine import Emissions, Engine
from rnnt.inference.recording import Clip, Recording
from rnnt.inference.stream import Stream
from rnnt.inference.transcript import Timeline, Transcript, Word, assemble, best_continuations
from rnnt.scoring.error_rates import Alternative

_POOLED_BATCHES = 4  # So much audio is sorted by length at a time.


@dataclasses.dataclass
class _Job:
    """One recording's result so far."""

    words: list[Word] = dataclasses.field(default_factory=list)
    nbest: list[Alternative] = dataclasses.field(default_factory=lambda: [Alternative("", 0.0)])
    error: UserError | None = None


def transcribe_all(engine: Engine, recordings: Iterable[Recording | UserError]) -> Iterator[Transcript | UserError]:
    """A result for each recording: its transcript, or what is wrong with it."""
    jobs: collections.deque[_Job] = collections.deque()
    pool: list[tuple[_Job, Clip]] = []
    room = _POOLED_BATCHES * engine.batch_seconds * engine.sample_rate
    pooled = 0
    for recording in recordings:
        jobs.append(job := _Job())
        for clip in _clips(engine, recording, job):
            pool.append((job, clip))
            pooled += len(clip.samples)
            if pooled >= room:
                _decode(engine, pool)
                pool, pooled = [], 0
        while jobs and not (pool and pool[0][0] is jobs[0]):
            yield _result(engine, jobs.popleft())
    _decode(engine, pool)
    yield from (_result(engine, job) for job in jobs)


def decode_by_length(engine: Engine, clips: list[Clip]) -> list[list[Emissions]]:
    """The hypotheses of each clip, in the order given."""
    seconds = np.array([len(clip.samples) / engine.sample_rate for clip in clips])
    order = np.argsort(-seconds, kind="stable")
    found: dict[int, list[Emissions]] = {}
    for batch in cut(seconds[order], np.zeros(len(clips)), engine.batch_seconds, max_characters=1):
        rows = order[batch].tolist()
        found.update(zip(rows, engine.decode([clips[row].samples for row in rows]), strict=True))
    return [found[row] for row in range(len(clips))]


def timeline_of(engine: Engine, clip: Clip) -> Timeline:
    rate = engine.sample_rate
    return Timeline(engine.frame_seconds, clip.start / rate, (clip.start + len(clip.samples)) / rate)


def _clips(engine: Engine, recording: Recording | UserError, job: _Job) -> Iterator[Clip]:
    """What is left to decode, once `job` has got the errors and what a stream can do."""
    try:
        if isinstance(recording, UserError):
            job.error = recording
        elif recording.is_long and engine.decodes_as_stream:
            stream = Stream(engine, engine.sample_rate)
            for block in recording.blocks():
                stream.feed(block)
            job.words += stream.finish().words
        else:
            yield from recording.clips()
    except UserError as error:
        job.error = error


def _decode(engine: Engine, pool: list[tuple[_Job, Clip]]) -> None:
    for (job, clip), ranked in zip(pool, decode_by_length(engine, [clip for _, clip in pool]), strict=True):
        job.words += assemble(engine.tokenizer, ranked[0], timeline_of(engine, clip))
        if engine.ranks:
            texts = [Alternative(engine.tokenizer.decode(found.tokens), found.score) for found in ranked]
            job.nbest = best_continuations(job.nbest, texts, engine.ranks)


def _result(engine: Engine, job: _Job) -> Transcript | UserError:
    return job.error or Transcript.of(job.words, job.nbest if engine.ranks else ())
