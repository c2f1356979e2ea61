"""Has the demo's voices read a text, for a small corpus with an open vocabulary. It needs espeak-ng.

  python -m tools.make_read_corpus sentences.txt data/read

The lines are shuffled and cut into phrases. No line and no voice is in both train.jsonl and dev.jsonl.
"""

import argparse
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile

from rnnt.data.corpus import Utterance
from rnnt.data.writer import write_manifest
from tools.make_demo_corpus import SAMPLE_RATE, VOICES, speak

MINUTES = {"dev": 8, "train": 60}
PHRASE_WORDS = 14


def phrases(lines: Iterable[str]) -> Iterator[str]:
    for words in filter(None, (line.lower().split() for line in lines)):
        yield from map(" ".join, np.array_split(words, -(-len(words) // PHRASE_WORDS)))


def record(folder: Path, name: str, lines: Iterator[str], rng: np.random.Generator) -> Iterator[Utterance]:
    seconds = 0.0
    for number, (text, voice) in enumerate(zip(phrases(lines), itertools.cycle(VOICES[name].split()))):
        samples, path = speak(text, voice, rng), folder / f"{name}-{number}.flac"
        soundfile.write(path, samples, SAMPLE_RATE)
        yield Utterance(path.stem, str(path), len(samples) / SAMPLE_RATE, text, speaker=voice)
        if (seconds := seconds + len(samples) / SAMPLE_RATE) >= 60 * MINUTES[name]:
            return
    raise SystemExit(f"The text ran out after {seconds / 60:.0f} minutes of {name}. Give some 12,000 words.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="English, with a sentence on each line")
    parser.add_argument("folder", type=Path)
    flags, rng = parser.parse_args(), np.random.default_rng(0)
    flags.folder.mkdir(parents=True, exist_ok=True)
    lines = iter(rng.permutation(flags.text.read_text().splitlines()).tolist())
    for name in MINUTES:
        write_manifest(list(record(flags.folder.absolute(), name, lines, rng)), str(flags.folder / f"{name}.jsonl"))


if __name__ == "__main__":
    main()
