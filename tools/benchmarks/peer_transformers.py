"""A Parakeet TDT model in `transformers`. It runs in an environment of its own.

Each command takes the model's name, a file with one audio path on each line, and a file to write:

  time        the benchmark's contestant, in float32; time_bfloat16 is the same in bfloat16
  transcribe  appends {"path": ..., "text": ...} for each clip that the file lacks
  encode      stores features and encoder frames of the first clip, cut to each remainder
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from tools.benchmarks import clips


class Model:
    def __init__(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        name, _, revision = name.removeprefix("hf://").partition("@")
        self._processor = transformers.AutoProcessor.from_pretrained(name, revision=revision or "main")
        self._model = transformers.ParakeetForTDT.from_pretrained(name, revision=revision or "main", dtype=dtype).eval()

    def transcribe(self, samples: Sequence[np.ndarray]) -> list[str]:
        inputs = self._processor(list(samples), sampling_rate=clips.SAMPLE_RATE)
        found = self._model.generate(**inputs.to(self._model.dtype))
        return self._processor.batch_decode(found.sequences, skip_special_tokens=True)

    def encode(self, samples: Sequence[np.ndarray]) -> dict[str, Any]:
        inputs = self._processor(list(samples), sampling_rate=clips.SAMPLE_RATE)
        encoded = self._model.encoder(**inputs)
        return {
            "features": inputs["input_features"],
            "features_lengths": inputs["attention_mask"].sum(1),
            "encoded": encoded.last_hidden_state,
            "encoded_lengths": encoded.attention_mask.sum(1),
        }


def main(command: str, name: str, listing: str, output: str) -> None:
    paths = clips.read_listing(listing)
    with torch.inference_mode():
        if command == "time":
            clips.measure(lambda: Model(name).transcribe, paths)
        elif command == "time_bfloat16":
            clips.measure(lambda: Model(name, torch.bfloat16).transcribe, paths)
        elif command == "transcribe":
            clips.transcribe_missing(lambda: Model(name).transcribe, paths, output)
        else:
            np.savez(output, **Model(name).encode(clips.every_remainder(paths[0])))


if __name__ == "__main__":
    main(*sys.argv[1:])
