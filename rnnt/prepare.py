"""Checks every row and clip of a corpus, reports on it, and can write it as a manifest or as TFRecord shards.

examples:
  rnnt prepare --data LibriSpeech/train-clean-100
  rnnt prepare --data cv/de/train.tsv --skip_bad --output=train.jsonl
  rnnt prepare --data train.jsonl --output=shards/train --shards=64
"""

import argparse
import sys
from collections.abc import Sequence

from rnnt.cli import command
from rnnt.data.report import prepare


def main(argv: Sequence[str] | None = None) -> int:
    flags = command.parser("prepare", __doc__)
    flags.add_argument(
        "--data",
        required=True,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="manifests, tables, corpus folders or globs, in any known format",
    )
    flags.add_argument("--output", metavar="PATH", help="a .jsonl file, - for standard output, or a folder of shards")
    flags.add_argument("--shards", type=int, metavar="N", help="write N TFRecord shards; run it again to resume")
    flags.add_argument("--json", action="store_true", help="print the report as one JSON object")
    command.add_corpus_flags(flags)
    command.add_overwrite_flag(flags)
    return command.run(flags, _prepare, argv)


def _prepare(flags: argparse.Namespace) -> None:
    prepare(
        flags.data,
        flags.output,
        shards=flags.shards,
        audio_root=flags.audio_root,
        skip_bad=flags.skip_bad,
        as_json=flags.json,
        overwrite=flags.overwrite,
    )


if __name__ == "__main__":
    sys.exit(main())
