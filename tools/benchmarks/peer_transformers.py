"""A pretrained model in `transformers`, in float32, in an environment of its own.

python -m tools.benchmarks.peer_transformers transcribe MODEL CLIPS OUTPUT
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers

BATCH_SIZE = 8


def read(path: str) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32")
    if rate != 16000 or samples.ndim != 1:
        sys.exit(f"{path} is not mono at 16 kHz, so the two sides would not be given the same samples.")
    return samples


def load(name: str) -> Callable[[Sequence[np.ndarray]], list[str]]:
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.ParakeetForTDT.from_pretrained(name, dtype=torch.float32).eval()

    def transcribe(clips: Sequence[np.ndarray]) -> list[str]:
        with torch.inference_mode():
            found = model.generate(**processor(list(clips), sampling_rate=16000))
        return processor.batch_decode(found.sequences, skip_special_tokens=True)

    return transcribe


def main(name: str, clips: str, output: str) -> None:
    done = {json.loads(line)["path"] for line in Path(output).read_text().splitlines()}
    paths = [path for path in Path(clips).read_text().splitlines() if path not in done]
    transcribe = load(name)
    for start in range(0, len(paths), BATCH_SIZE):
        batch = paths[start : start + BATCH_SIZE]
        rows = zip(batch, transcribe([read(path) for path in batch]), strict=True)
        with open(output, "a") as file:
            file.writelines(json.dumps({"path": path, "text": text}) + "\n" for path, text in rows)


if __name__ == "__main__":
    main(*sys.argv[2:])
