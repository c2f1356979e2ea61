"""Checks a pretrained model against `transformers` on real speech: `python -m tools.compare_pretrained CORPUS...`.

It fails unless features and encoder frames agree to 1e-3 of each frame's norm, for lengths of every remainder, and
98% of the greedy transcripts are identical. It prints those that differ, and each side's WER without case and
punctuation. Both sides keep their results, so the same command takes up a run that was stopped.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from rnnt.data.corpus import Utterance
from rnnt.data.sources import load_corpus
from rnnt.data.text import TextNormalizer
from rnnt.scoring.wer import Scored
from rnnt.system import process
from tools.benchmarks import clips, pretrained

ROOT = Path(__file__).resolve().parent.parent


def run_peer(flags: argparse.Namespace, command: str, output: Path) -> None:
    python, listing = flags.peers.absolute() / "transformers/bin/python", flags.results / "clips.txt"
    module = "tools.benchmarks.peer_transformers"
    subprocess.run([python, "-m", module, command, flags.model, listing, output], cwd=ROOT, check=True)


def frame_errors(name: str, path: str, expected: Path) -> dict[str, float]:
    """The largest error of any frame of the features, and of the encoder, relative to that frame's norm."""
    process.set_defaults()
    from rnnt.data.loader import pad
    from rnnt.pretrained.open import open_model
    from rnnt.structs import Context

    folder = open_model(name)
    with folder.config().active():
        _, model = folder.build_model()
    folder.load_weights(model)
    features, theirs, errors = model.frontend(pad(clips.every_remainder(path), np.float32)), np.load(expected), {}
    for part, ours in {"features": features, "encoded": model.encoder(features, Context())}.items():
        np.testing.assert_array_equal(ours.lengths, theirs[f"{part}_lengths"])
        valid = np.arange(theirs[part].shape[1]) < theirs[f"{part}_lengths"][:, None]
        actual, wanted = ours.values.numpy()[ours.mask().numpy()], theirs[part][valid]
        errors[part] = float(np.max(np.linalg.norm(actual - wanted, axis=1) / np.linalg.norm(wanted, axis=1)))
    return errors


def wer(utterances: list[Utterance], texts: dict[str, str]) -> float:
    normalize = TextNormalizer()
    scored = [Scored(u.id, None, normalize(u.text), normalize(texts[u.audio_filepath]), 0.0) for u in utterances]
    return sum(each.word_errors for each in scored) / sum(len(each.reference.split()) for each in scored)


def report(name: str, utterances: list[Utterance], ours: dict[str, str], theirs: dict[str, str]) -> float:
    """Prints one corpus's results, and returns the share of identical transcripts."""
    differing = [u.audio_filepath for u in utterances if ours[u.audio_filepath] != theirs[u.audio_filepath]]
    print(
        f"{name}: {len(utterances) - len(differing)} of {len(utterances)} identical; "
        f"WER {wer(utterances, ours):.2%} here and {wer(utterances, theirs):.2%} in transformers"
    )
    for path in differing:
        print(f"  {path}\n    here:         {ours[path]}\n    transformers: {theirs[path]}")
    return 1 - len(differing) / len(utterances)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", metavar="CORPUS", help="of whole files, mono at 16 kHz")
    parser.add_argument("--model", default="hf://nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--peers", type=Path, default=Path(os.environ.get("RNNT_PEERS", ROOT / ".peers")))
    parser.add_argument("--results", type=lambda path: Path(path).absolute(), default="runs/compare_pretrained")
    flags = parser.parse_args()
    corpora = {
        name: sorted(load_corpus(os.path.abspath(name)), key=lambda each: each.duration) for name in flags.corpora
    }
    paths = [utterance.audio_filepath for utterances in corpora.values() for utterance in utterances]
    flags.results.mkdir(parents=True, exist_ok=True)
    (flags.results / "clips.txt").write_text("\n".join(paths) + "\n")
    ours, theirs = flags.results / "rnnt.jsonl", flags.results / "transformers.jsonl"
    if set(paths) - clips.read_texts(theirs).keys():
        run_peer(flags, "transcribe", theirs)
    clips.transcribe_missing(lambda: pretrained.load(flags.model), paths, ours)
    shares = [report(name, each, clips.read_texts(ours), clips.read_texts(theirs)) for name, each in corpora.items()]
    if not (frames := flags.results / f"{Path(paths[0]).stem}.npz").exists():
        run_peer(flags, "encode", frames)
    errors = frame_errors(flags.model, paths[0], frames)
    print("The largest relative error of a frame: " + ", ".join(f"{part} {x:.1e}" for part, x in errors.items()))
    if min(shares) < 0.98 or not all(error < 1e-3 for error in errors.values()):
        sys.exit("The two disagree.")


if __name__ == "__main__":
    main()
