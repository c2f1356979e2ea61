"""Real updates of `librispeech.gin`, through public names alone, so that it also measures an older release."""

import json
import sys
import tempfile
import time

import gin

import rnnt
from tools.benchmarks.workloads import memory_mb

UPDATES, BATCH_SECONDS = 100, 40


def main(corpus: str, _: str) -> None:
    """Times the updates after the first, with the loading of their audio and whatever a new shape costs."""
    settings = [f"TRAIN_DATA={corpus!r}", f"BATCH_SECONDS={BATCH_SECONDS}", f"TRAIN_STEPS={UPDATES + 1}", "LOG_EVERY=1"]
    ends: list[float] = []
    gin.external_configurable(lambda *_: ends.append(time.perf_counter()), "note_the_time")
    with tempfile.TemporaryDirectory() as folder:
        runner = rnnt.Runner.from_gin(["librispeech.gin"], [*settings, "Recipe.hooks=[@note_the_time]"], folder, "cpu")
        runner.train()
        with open(f"{folder}/metrics.jsonl") as rows:
            rates = [json.loads(row)["audio_per_second"] for row in rows][1:]
    audio = sum(rate * (end - start) for rate, start, end in zip(rates, ends, ends[1:], strict=False))
    print(json.dumps({"calls": [ends[-1] - ends[0]], "audio_seconds": audio, "peak_mb": memory_mb("VmHWM")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
