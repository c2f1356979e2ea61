"""Measures what hotwords gain and cost, from the `--output` files of `rnnt evaluate` with and without them.

  python -m tools.hotword_recall --model_dir=runs/an4 --hotwords=words.txt plain.jsonl boosted.jsonl

An occurrence of a phrase is recalled if each of its words is aligned with itself. Any other occurrence in a
transcript is a false alarm.
"""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnnt.cli import command
from rnnt.errors import UserError

Alignment = Sequence[Sequence[str | None]]


class Counts(NamedTuple):
    spoken: int
    recalled: int
    false_alarms: int


def count(alignments: Iterable[Alignment], phrases: Iterable[str]) -> Counts:
    wanted, spoken, recalled, written = {tuple(phrase.split()) for phrase in phrases}, 0, 0, 0
    for alignment in alignments:
        reference, hypothesis = (_occurrences(alignment, side, wanted) for side in (0, 1))
        spoken, recalled, written = (
            spoken + len(reference),
            recalled + len(reference & hypothesis),
            written + len(hypothesis),
        )
    return Counts(spoken, recalled, written - recalled)


def _occurrences(alignment: Alignment, side: int, phrases: set[tuple[str, ...]]) -> set[tuple]:
    """Each phrase in the reference (side 0) or the transcript (1), with the columns that it takes up."""
    columns = [column for column, pair in enumerate(alignment) if pair[side] is not None]
    words = tuple(alignment[column][side] for column in columns)
    spans = (slice(start, start + size) for size in set(map(len, phrases)) for start in range(len(words)))
    return {(words[span], *columns[span]) for span in spans if words[span] in phrases}


def _measure(flags: argparse.Namespace) -> None:
    from rnnt.data.lines import lines_of_named_file
    from rnnt.decoding.hotwords import read_hotwords
    from rnnt.pretrained.open import open_model

    source = open_model(flags.model_dir)
    with source.config().active():
        recipe = source.build_recipe()
    phrases = read_hotwords(flags.hotwords, recipe.tokenizer, recipe.normalizer)
    for path in flags.outputs:
        alignments = []
        for number, line in lines_of_named_file(path):
            try:
                alignments.append(json.loads(line)["alignment"])
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{path}, line {number}: no alignment. Give a file of evaluate --output.") from error
        spoken, recalled, false_alarms = count(alignments, phrases)
        if not spoken:
            raise UserError(f"No reference in {path} holds a phrase of {flags.hotwords}. Choose other phrases.")
        print(f"{path}: recall {recalled / spoken:.1%} ({recalled} of {spoken}), {false_alarms} false alarms")


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("outputs", nargs="+", metavar="FILE")
    flags.add_argument("--model_dir", required=True, help="the run, whose normaliser the phrases go through")
    flags.add_argument("--hotwords", required=True, metavar="FILE")
    return command.run(flags, _measure, None)


if __name__ == "__main__":
    sys.exit(main())
