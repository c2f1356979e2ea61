"""Measures this package beside its peers: `python tools/benchmark.py CASE... [--json]`.

cases:
  loss          joiner, loss and gradients; also ten times the cells, and the long batch
  step          one update of Conformer-S
  training      a hundred updates of Conformer-S on real speech, in all their shapes; needs --corpus
  learning      the time in which scratch.gin reaches the CER that TensorFlowASR has after --minutes; needs --corpus
                and --dev
  input         from FLAC files to augmented features, and the padding of an epoch; needs --corpus
  accumulation  four micro-batches in one update, against the same four as updates of their own
  decode        greedy search against a frame-by-frame loop and beam 4, at batch 32; one stream on one thread
  streams       how many live streams a model carries, in batches and one at a time; needs --speech and --model_dir
  pretrained    Parakeet beside transformers, and from the command to the text of one clip; needs --speech
  fine_tune     updates of Parakeet's low-rank adapters, beside transformers with peft; needs --speech

Each contestant runs in a process of its own, in turn with the others. A peer takes part if --peers has a folder of
its name with a virtual environment in it; `make peers` makes them. Memory is read from Linux's /proc.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnt.data.sources import load_corpus
from rnnt.system import process

ROOT = Path(__file__).resolve().parent.parent
MODEL = "hf://nvidia/parakeet-tdt-0.6b-v3"
BATCH_SIZE = 8  # As in benchmarks/clips.py, which this script cannot import.
TRAINING_BATCH_SIZE = 6
PEERS = ("tensorflowasr", "torchaudio", "k2", "k2_pruned", "transformers", "transformers_bfloat16", "peft")
Results = dict[str, dict[str, Any]]


class Contestant(NamedTuple):
    module: str
    arguments: tuple[str, ...]
    peer: str | None = None
    exact: bool = False
    """Whether its loss and gradients must agree with our exact ones."""
    once: bool = False
    """Too slow to repeat in every round."""


CASES = {
    "loss": {
        "exact": Contestant("ours", ("loss", "exact")),
        "pruned": Contestant("ours", ("loss", "pruned")),
        "tensorflowasr": Contestant("peer_tensorflowasr", ("loss",), "tensorflowasr", exact=True),
        "k2_pruned": Contestant("peer_torch", ("k2_pruned",), "k2"),
        "k2": Contestant("peer_torch", ("k2",), "k2", exact=True, once=True),
        "torchaudio": Contestant("peer_torch", ("torchaudio",), "torchaudio", exact=True, once=True),
        "exact_tenfold": Contestant("ours", ("loss", "tenfold"), once=True),
        "exact_long": Contestant("ours", ("loss", "long"), once=True),
    },
    "step": {
        "exact": Contestant("ours", ("step", "exact")),
        "pruned": Contestant("ours", ("step", "pruned")),
        "pruned_bfloat16": Contestant("ours", ("step", "pruned", "mixed_bfloat16")),
        "tensorflowasr": Contestant("peer_tensorflowasr", ("step",), "tensorflowasr"),
    },
    "training": {"conformer_s": Contestant("training", (), once=True)},
    "learning": {
        "tensorflowasr": Contestant("peer_tensorflowasr_learning", (), "tensorflowasr", once=True),
        "scratch": Contestant("learning", ("race",), once=True),
    },
    "input": {"pipeline": Contestant("input_pipeline", ())},
    "accumulation": {"conformer_s": Contestant("ours", ("accumulation", "pruned"), once=True)},
    "decode": {name: Contestant("decode", (name,), once=True) for name in ("batch", "stream")},
    "streams": {f"batch_{size}": Contestant("streams", (str(size),), once=True) for size in (1, 8, 64)},
    "pretrained": {
        "parakeet": Contestant("pretrained", ("time", MODEL), once=True),
        "parakeet_bfloat16": Contestant("pretrained", ("time_bfloat16", MODEL), once=True),
        "transformers": Contestant("peer_transformers", ("time", MODEL), "transformers", once=True),
        "transformers_bfloat16": Contestant("peer_transformers", ("time_bfloat16", MODEL), "transformers", once=True),
        "one_clip": Contestant("pretrained", ("command", MODEL)),
    },
    "fine_tune": {
        "adapters": Contestant("fine_tune", (MODEL, "float32"), once=True),
        "adapters_bfloat16": Contestant("fine_tune", (MODEL, "mixed_bfloat16"), once=True),
        "peft": Contestant("peer_peft", (MODEL,), "transformers", once=True),
    },
}


def run_once(contestant: Contestant, python: Path, results: Path, *extra: str) -> dict[str, Any]:
    command = [str(python), "-m", f"tools.benchmarks.{contestant.module}", *contestant.arguments, *extra, str(results)]
    env = dict(os.environ) if contestant.peer else process.DEFAULTS | dict(os.environ)  # Each with its own defaults.
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def disagreement(ours: Path, theirs: Path) -> list[float]:
    """The relative error of the losses, and of each of the four gradients."""
    pairs = zip(np.load(ours).values(), np.load(theirs).values(), strict=True)
    return [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs]


def case_arguments(case: str, flags: argparse.Namespace, folder: Path) -> list[str]:
    """What every contestant of a case is given."""
    if case == "input":
        return [str(Path(path).resolve()) for path in (flags.corpus, flags.lengths or flags.corpus)]
    if case == "training":
        return [str(Path(flags.corpus).resolve())]
    if case == "learning":
        corpora = [str(Path(path).resolve()) for path in (flags.corpus, flags.dev)]
        run_once(Contestant("learning", ("prepare",)), Path(sys.executable), folder, str(folder), *corpora)
        return [str(folder), str(flags.minutes), *corpora]
    if case == "streams":
        return [str(Path(path).resolve()) for path in (flags.model_dir, flags.speech)]
    if case not in ("pretrained", "fine_tune"):
        return []
    utterances = sorted(load_corpus(os.path.abspath(flags.speech)), key=lambda utterance: utterance.duration)
    if case == "fine_tune":
        from rnnt.data.text import SentenceStyle  # Its package imports TensorFlow.

        style, stride = SentenceStyle(capitals=True, full_stop=True), TRAINING_BATCH_SIZE * flags.every
        rows = [{"audio": each.audio_filepath, "text": style(each.text)} for each in utterances]
        updates = [rows[first : first + TRAINING_BATCH_SIZE] for first in range(0, len(rows), stride)]
        (folder / "updates.json").write_text(json.dumps(updates))
        return [str(folder / "updates.json")]
    batches = [utterances[first : first + BATCH_SIZE] for first in range(0, len(utterances), BATCH_SIZE * flags.every)]
    (folder / "clips.txt").write_text("".join(f"{each.audio_filepath}\n" for batch in batches for each in batch))
    return [str(folder / "clips.txt")]


def run_case(case: str, flags: argparse.Namespace, folder: Path) -> Results:
    runs: dict[str, list[dict[str, Any]]] = {}
    extra = case_arguments(case, flags, folder)
    for number in range(flags.rounds):
        for name, contestant in CASES[case].items():
            python = (
                flags.peers.absolute() / contestant.peer / "bin/python" if contestant.peer else Path(sys.executable)
            )
            if not python.exists():
                print(f"{case}: {name} is left out, since there is no {python}", file=sys.stderr)
            elif (number == 0 or not contestant.once) and name in (flags.only or [name]):
                print(f"{case}: {name}, round {number + 1}", file=sys.stderr)
                runs.setdefault(name, []).append(run_once(contestant, python, folder / f"{name}.npz", *extra))
    results: Results = {}
    for name, found in runs.items():
        medians = {key: statistics.median(run[key] for run in found) for key in found[0] if key != "calls"}
        results[name] = {"seconds": statistics.median(call for run in found for call in run["calls"]), **medians}
        if CASES[case][name].exact and "exact" in runs:
            loss_error, *errors = disagreement(folder / "exact.npz", folder / f"{name}.npz")
            if not (loss_error < 1e-5 and np.max(errors) < 2e-3):
                sys.exit(f"{name} disagrees with the exact loss: relative errors {loss_error} and {errors}")
            results[name] |= {"loss_error": loss_error, "gradient_error": max(errors)}
    return results


def add_ratios(results: Results, matmul_rate: float) -> None:
    for name, result in results.items():
        if "flops" in result:
            result["matmul_share"] = result.pop("flops") / result["seconds"] / matmul_rate
        if "audio_seconds" in result:
            result["audio_per_second"] = result.pop("audio_seconds") / result["seconds"]
        if name.removesuffix("_bfloat16") in ("exact", "pruned", "parakeet", "adapters", "scratch"):
            peers = (peer for peer in PEERS if peer in results)
            result |= {f"speedup_over_{peer}": results[peer]["seconds"] / result["seconds"] for peer in peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE")
    parser.add_argument("--json", action="store_true", help="print one object for each case")
    parser.add_argument("--peers", type=Path, default=Path(os.environ.get("RNNT_PEERS", ROOT / ".peers")))
    parser.add_argument("--rounds", type=int, default=2, help="processes for each contestant")
    parser.add_argument("--only", action="append", metavar="CONTESTANT", help="repeatable")
    parser.add_argument("--corpus", default=os.environ.get("RNNT_BENCH_CORPUS"), help="such as a LibriSpeech split")
    parser.add_argument("--dev", help="the corpus that `learning` scores on")
    parser.add_argument("--minutes", type=float, default=30, help="for which the peer trains in `learning`")
    parser.add_argument("--lengths", help="JSON Lines with durations and texts, for the padding (default: the corpus)")
    parser.add_argument("--speech", help="a corpus of short clips, mono at 16 kHz, for the cases with Parakeet")
    parser.add_argument("--model_dir", help="the run folder of a streaming model, for `streams`")
    parser.add_argument("--every", type=int, default=4, metavar="N", help="time every Nth of its batches (default: 4)")
    flags = parser.parse_args()
    if {"pretrained", "fine_tune"} & set(flags.cases) and not flags.speech:
        parser.error("the cases with Parakeet need real audio: give a corpus with --speech")
    if "streams" in flags.cases and not (flags.speech and flags.model_dir):
        parser.error("that case needs real audio and a trained model: give --speech and --model_dir")
    if {"input", "training", "learning"} & set(flags.cases) and not flags.corpus:
        parser.error("that case reads real audio: give a corpus, such as a LibriSpeech split, with --corpus")
    if "learning" in flags.cases and not flags.dev:
        parser.error("that case scores on held-out speech: give it with --dev")
    with tempfile.TemporaryDirectory() as folder:
        probe = run_once(Contestant("ours", ("matmul", "-")), Path(sys.executable), Path(folder, "matmul.npz"))
        rate = probe["flops"] / statistics.median(probe["calls"])
        for case in flags.cases:
            results = run_case(case, flags, Path(folder))
            add_ratios(results, rate)
            if flags.json:
                print(json.dumps({"case": case, "matmul_gflops": rate / 1e9, "results": results}), flush=True)
                continue
            print(f"{case} (this machine multiplies matrices at {rate / 1e9:.0f} GFLOP/s)")
            for name, result in results.items():
                print(f"  {name}: " + ", ".join(f"{key} {value:.4g}" for key, value in result.items()), flush=True)


if __name__ == "__main__":
    main()
