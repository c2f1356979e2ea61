"""The clips that both sides of a comparison of pretrained models get, and how a side is run on them."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from tools.benchmarks.workloads import memory_mb

BATCH_SIZE = 8
SAMPLE_RATE = 16000
Transcribe = Callable[[Sequence[np.ndarray]], list[str]]


def read_listing(listing: str) -> list[str]:
    return Path(listing).read_text().splitlines()


def read(path: str) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32")
    if rate != SAMPLE_RATE or samples.ndim != 1:
        sys.exit(f"{path} is not mono at 16 kHz. Both sides must be given the same samples, so neither resamples.")
    return samples


def batches(paths: Sequence[str]) -> list[Sequence[str]]:
    return [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]


def every_remainder(path: str) -> list[np.ndarray]:
    """A clip, cut to eight neighbouring numbers of 10 ms frames."""
    samples = read(path)
    return [samples[: len(samples) - 160 * frames] for frames in range(8)]


def read_texts(output: str | Path) -> dict[str, str]:
    lines = Path(output).read_text().splitlines() if Path(output).exists() else []
    return {row["path"]: " ".join(row["text"].split()) for row in map(json.loads, lines)}


def transcribe_missing(load: Callable[[], Transcribe], paths: Sequence[str], output: str | Path) -> None:
    """Appends a line to `output` for each clip that it lacks, so that a run can be stopped and taken up again."""
    done = read_texts(output)
    if not (missing := [path for path in paths if path not in done]):
        return
    transcribe = load()
    for batch in batches(missing):
        rows = zip(batch, transcribe([read(path) for path in batch]), strict=True)
        with open(output, "a") as file:
            file.writelines(json.dumps({"path": path, "text": text}) + "\n" for path, text in rows)


def measure_updates(load: Callable[[], Callable[[list[np.ndarray], list[str]], float]], listing: str) -> dict[str, Any]:
    """Times a pass over the updates in a JSON file. The first is made once before, to take any one-off cost."""
    updates = json.loads(Path(listing).read_text())
    inputs = [([read(row["audio"]) for row in rows], [row["text"] for row in rows]) for rows in updates]
    began = time.perf_counter()
    update = load()
    update(*inputs[0])
    ready, processor = time.perf_counter(), time.process_time()
    for audio, texts in inputs:
        if not np.isfinite(update(audio, texts)):
            sys.exit("A loss was not finite.")
    found = {"calls": [time.perf_counter() - ready], "cpu_seconds": time.process_time() - processor}
    seconds = sum(len(samples) for audio, _ in inputs for samples in audio) / SAMPLE_RATE
    return found | {"first_seconds": ready - began, "peak_mb": memory_mb("VmHWM"), "audio_seconds": seconds}


def measure(load: Callable[[], Transcribe], paths: Sequence[str]) -> None:
    """Prints one JSON object on a pass over the clips. One second of audio goes first, to take any one-off cost."""
    began = time.perf_counter()
    transcribe = load()
    transcribe([read(paths[0])[:SAMPLE_RATE]])
    ready, processor, samples = time.perf_counter(), time.process_time(), 0
    for batch in batches(paths):
        audio = [read(path) for path in batch]
        samples += sum(map(len, audio))
        transcribe(audio)
    found = {"calls": [time.perf_counter() - ready], "cpu_seconds": time.process_time() - processor}
    facts = {"first_seconds": ready - began, "peak_mb": memory_mb("VmHWM"), "audio_seconds": samples / SAMPLE_RATE}
    print(json.dumps(found | facts))
