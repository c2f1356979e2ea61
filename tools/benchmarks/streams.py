"""Live streams through `Recognizer.feed_streams`. Its seconds of audio a second are streams carried in real time."""

import json
import sys
import time

import numpy as np

from rnnt import Recognizer
from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from tools.benchmarks.workloads import memory_mb

STREAMS, CHUNK_MS, CHUNKS, WARM_UP = 64, 320, 60, 4


def main(batch_size: str, model_dir: str, corpus: str, _: str) -> None:
    """Each call gives every stream its next chunk, `batch_size` streams at a time."""
    recognizer, size = Recognizer.load(model_dir, chunk_ms=CHUNK_MS), int(batch_size)
    speech = np.concatenate([read_utterance(row, recognizer.sample_rate) for row in load_corpus(corpus)[:200]])
    block = recognizer.sample_rate * CHUNK_MS // 1000
    audio = np.resize(speech, [STREAMS, CHUNKS, block])
    streams, seconds = [recognizer.stream() for _ in range(STREAMS)], []
    for chunk in range(CHUNKS):
        began = time.perf_counter()
        for first in range(0, STREAMS, size):
            recognizer.feed_streams(dict(zip(streams[first : first + size], audio[first:, chunk], strict=False)))
        seconds.append(time.perf_counter() - began)
    words = sum(len(stream.finish().words) for stream in streams)
    report = {"calls": [sum(seconds[WARM_UP:])], "audio_seconds": STREAMS * (CHUNKS - WARM_UP) * CHUNK_MS / 1000}
    print(json.dumps(report | {"words": words, "peak_mb": memory_mb("VmHWM")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
