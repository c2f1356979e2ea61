"""The whole `rnnt train` command with `scratch.gin`, in ever longer runs until one has the peer's CER."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from rnnt.data.text import TextNormalizer
from rnnt.scoring.wer import Scored, summarize
from tools.benchmarks.workloads import SAMPLE_RATE

FRACTIONS = 0.2, 0.4, 1.0
"""Of the peer's time."""


def prepare(folder: str, train: str, dev: str, _: str) -> None:
    """Writes the peer's inputs: decoded audio, and the training text as we normalise it."""
    for split, path in {"train": train, "dev": dev}.items():
        np.savez(Path(folder, f"{split}.npz"), *(read_utterance(each, SAMPLE_RATE) for each in load_corpus(path)))
    Path(folder, "texts.json").write_text(json.dumps(list(map(TextNormalizer(), load_corpus(train).texts()))))
    print(json.dumps({}))


def race(folder: str, minutes: str, train: str, dev: str, _: str) -> None:
    """Both are scored greedily, without an n-gram. Without the peer's transcripts it makes the shortest run alone."""
    facts = {}
    if (path := Path(folder, "transcripts.json")).exists():
        normalize = TextNormalizer()
        pairs = zip(load_corpus(dev), json.loads(path.read_text()), strict=True)
        results = [Scored(each.id, None, normalize(each.text), normalize(text), None) for each, text in pairs]
        facts["peer_cer"] = summarize(results)["cer"]
    for fraction in FRACTIONS:
        seconds, facts["cer"] = _train(train, dev, fraction * float(minutes))
        if facts["cer"] <= facts.get("peer_cer", 1.0):
            break
    facts["peak_mb"] = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(json.dumps({"calls": [seconds], **facts}))


def _train(train: str, dev: str, minutes: float) -> tuple[float, float]:
    """The seconds that the command took, and its greedy CER."""
    with tempfile.TemporaryDirectory() as run:
        settings = f"TRAIN_DATA={train!r}", f"EVAL_DATA={dev!r}", f"TRAIN_MINUTES={minutes}"
        flags = ["--gin_file=scratch.gin", f"--model_dir={run}", *(f"--gin.{each}" for each in settings)]
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rnnt.train", *flags], check=True, stdout=sys.stderr)
        return time.perf_counter() - began, json.loads(Path(run, "outcome.json").read_text())["greedy"]["cer"]


if __name__ == "__main__":
    (prepare if sys.argv[1] == "prepare" else race)(*sys.argv[2:])
