"""A pretrained model in this package. It takes the arguments of `peer_transformers`, with these commands:

time           the benchmark's contestant
time_bfloat16  the same in mixed_bfloat16
command        the time from starting `rnnt transcribe` to its end, on the first clip
"""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Sequence

import numpy as np

import rnnt
from tools.benchmarks import clips


def load(name: str, precision: str = "float32") -> clips.Transcribe:
    recognizer = rnnt.Recognizer.load(name, overrides=[f"PRECISION={precision}"])

    def transcribe(samples: Sequence[np.ndarray]) -> list[str]:
        texts = []
        for result in recognizer.transcribe_many(samples, clips.SAMPLE_RATE):
            if isinstance(result, Exception):
                raise result
            texts.append(result.text)
        return texts

    return transcribe


def main(command: str, name: str, listing: str, _: str) -> None:
    paths = clips.read_listing(listing)
    if command != "command":
        clips.measure(lambda: load(name, "float32" if command == "time" else "mixed_bfloat16"), paths)
        return
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "rnnt", "transcribe", f"--model_dir={name}", paths[0]], check=True)
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(json.dumps({"calls": [time.perf_counter() - began], "peak_mb": peak_mb}))


if __name__ == "__main__":
    main(*sys.argv[1:])
