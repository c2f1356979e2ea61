"""Writes train.jsonl, dev.jsonl and test.jsonl for CMU AN4, as published at github.com/cmusphinx/an4.

AN4 has no development set, so eight whole training speakers become one: three women and five men, evenly spaced in
the alphabetical list of each sex.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Sequence

from rnnt.cli import command
from rnnt.data.audio.read import read_header
from rnnt.data.corpus import Utterance
from rnnt.data.sources.audio_paths import absolute
from rnnt.data.sources.manifest import write_manifest
from rnnt.errors import UserError
from rnnt.system import files

DEV_SPEAKERS = {"f": 3, "m": 5}  # A speaker's name begins with their sex.
_TRANSCRIPTION = re.compile(r"(?:<s>)?\s*(?P<text>.*?)\s*(?:</s>)?\s*\((?P<id>\S+)\)\s*")


def read_split(folder: str, split: str) -> Iterator[Utterance]:
    stem = os.path.join(folder, "etc", f"an4_{split}")
    if not files.exists(f"{stem}.fileids"):
        raise UserError(f"{stem}.fileids does not exist. Give the folder that holds AN4's etc/ and wav/.")
    texts = _read_transcription(f"{stem}.transcription")
    for file_id in files.read_text(f"{stem}.fileids").split():
        speaker, name = file_id.split("/")[-2:]
        if name not in texts:
            raise UserError(f"{stem}.transcription has no line for {name}. Clone AN4 again.")
        path = os.path.join(folder, "wav", f"{file_id}.wav")
        yield Utterance(name, path, read_header(path).seconds, texts[name], speaker=speaker)


def _read_transcription(path: str) -> dict[str, str]:
    texts = {}
    for number, line in enumerate(files.read_text(path).splitlines(), start=1):
        if not (match := _TRANSCRIPTION.fullmatch(line)):
            raise UserError(f"{path}, line {number}: the line does not end in (ID). Clone AN4 again.")
        texts[match["id"]] = match["text"]
    return texts


def dev_speakers(train: Sequence[Utterance]) -> set[str]:
    chosen: set[str] = set()
    for sex, count in DEV_SPEAKERS.items():
        names = sorted({u.speaker for u in train if u.speaker and u.speaker.startswith(sex)})
        if len(names) <= count:
            raise UserError(f"Only {len(names)} training speakers begin with {sex!r}. Give the whole of AN4.")
        chosen.update(names[(2 * part + 1) * len(names) // (2 * count)] for part in range(count))
    return chosen


def prepare(arguments: argparse.Namespace) -> None:
    folder, output = absolute(files.resolve(arguments.an4_folder)), files.resolve(arguments.output_folder)
    train = list(read_split(folder, "train"))
    held_out = dev_speakers(train)
    splits = {
        "train": [utterance for utterance in train if utterance.speaker not in held_out],
        "dev": [utterance for utterance in train if utterance.speaker in held_out],
        "test": list(read_split(folder, "test")),
    }
    files.make_dirs(output)
    for name, utterances in splits.items():
        path = os.path.join(output, f"{name}.jsonl")
        write_manifest(utterances, path)
        print(f"{path}: {len(utterances)} utterances, {len({u.speaker for u in utterances})} speakers")


def main(argv: Sequence[str] | None = None) -> int:
    flags = argparse.ArgumentParser(prog="python -m tools.prepare_an4", description=__doc__)
    flags.add_argument("an4_folder", help="the folder that holds etc/ and wav/")
    flags.add_argument("output_folder")
    return command.run(flags, prepare, argv)


if __name__ == "__main__":
    sys.exit(main())
