"""Joins a corpus's clips into long recordings, and compares their WER and alignment with the clips' own.

python -m tools.measure_long_form runs/an4 data/an4/dev.jsonl
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein

from rnnt import Recognizer
from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from rnnt.runs.folder import load_recipe
from tools.benchmarks.workloads import memory_mb


class Clip(NamedTuple):
    samples: np.ndarray
    words: list[str]


class Joining(NamedTuple):
    """What lies between two clips."""

    least_seconds: float
    most_seconds: float
    decibels: float
    """The level of its white noise."""


JOININGS = {
    "digital silence, 0.3 to 2 s": Joining(0.3, 2.0, -np.inf),
    "noise at -70 dBFS, 0.3 to 2 s": Joining(0.3, 2.0, -70.0),
    "noise at -55 dBFS, 0.3 to 2 s": Joining(0.3, 2.0, -55.0),
    "digital silence, 0.1 s": Joining(0.1, 0.1, -np.inf),
    "nothing": Joining(0.0, 0.0, -np.inf),
}


def with_gaps(clips: Sequence[Clip], joining: Joining, rate: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Each clip, and after each a gap."""
    for clip in clips:
        count = round(rate * rng.uniform(joining.least_seconds, joining.most_seconds))
        yield from (clip.samples, (10 ** (joining.decibels / 20) * rng.standard_normal(count)).astype(np.float32))


def measure(recognizer: Recognizer, clips: Sequence[Clip], joining: Joining, seeds: int) -> dict[str, float]:
    """Over one recording of all clips for each seed, in shuffled order, so that the speaker changes at most joins."""
    rate, errors, inside = recognizer.sample_rate, 0, []
    for rng in map(np.random.default_rng, range(seeds)):
        order = [clips[i] for i in rng.permutation(len(clips))]
        parts = list(with_gaps(order, joining, rate, rng))
        audio, words = np.concatenate(parts), [word for clip in order for word in clip.words]
        errors += Levenshtein.distance(words, recognizer.transcribe(audio, rate).text.split())
        bounds = np.cumsum([0, *map(len, parts[:-1])]).reshape(-1, 2) / rate
        homes = np.repeat(bounds.round(3), [len(clip.words) for clip in order], axis=0)
        aligned = recognizer.align(audio, " ".join(words), rate).words
        inside += [start <= word.start and word.end <= end for word, (start, end) in zip(aligned, homes, strict=True)]
    return {"wer": round(errors / len(inside), 4), "aligned_inside_own_clip": round(float(np.mean(inside)), 4)}


def measure_memory(recognizer: Recognizer, clips: Sequence[Clip], hours: float) -> dict[str, float]:
    """The process's peak memory after a file of that length, which is never held whole here either."""
    rate, rng, words = recognizer.sample_rate, np.random.default_rng(0), []
    with tempfile.NamedTemporaryFile(suffix=".flac") as file:
        with soundfile.SoundFile(file.name, "w", rate, 1) as sound:
            while sound.frames < 3600 * hours * rate:
                clip = clips[int(rng.integers(len(clips)))]
                words += clip.words
                sound.write(np.concatenate(list(with_gaps([clip], next(iter(JOININGS.values())), rate, rng))))
        errors = Levenshtein.distance(words, recognizer.transcribe(file.name).text.split())
    return {"hours": hours, "wer": round(errors / len(words), 4), "peak_mb": round(memory_mb("VmHWM"))}


def read_clips(model_dir: str, data: str, rate: int) -> list[Clip]:
    normalizer = load_recipe(model_dir).normalizer
    return [Clip(read_utterance(row, rate), normalizer(row.text).split()) for row in load_corpus(data)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir")
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--hours", type=float, nargs="+", help="measure memory on files this long instead")
    parser.add_argument("--segment_seconds", type=float)
    parser.add_argument("--chunk_ms", type=float, help="a streaming model then takes each recording as one stream")
    flags = parser.parse_args()
    whole, recognizer = (
        Recognizer.load(flags.model_dir, segment_seconds=seconds, chunk_ms=flags.chunk_ms)
        for seconds in (3600, flags.segment_seconds)
    )
    rate = recognizer.sample_rate
    clips = read_clips(flags.model_dir, flags.data, rate)
    for hours in flags.hours or ():
        print(json.dumps(measure_memory(recognizer, clips, hours)), flush=True)
    if not flags.hours:
        errors = sum(Levenshtein.distance(c.words, whole.transcribe(c.samples, rate).text.split()) for c in clips)
        words = sum(len(clip.words) for clip in clips)
        print(json.dumps({"clip_by_clip_wer": round(errors / words, 4), "clips": len(clips), "words": words}))
        for name, joining in JOININGS.items():
            print(json.dumps({"between": name, **measure(recognizer, clips, joining, flags.seeds)}), flush=True)


if __name__ == "__main__":
    main()
