"""Writes a pretrained model as an ordinary run folder, which records its name, revision and licence.

examples:
  rnnt convert --source=hf://nvidia/parakeet-tdt-0.6b-v3 --output=runs/parakeet
  rnnt convert --source=downloads/parakeet --output=runs/parakeet
"""

import argparse
import sys
from collections.abc import Sequence

from rnnt.config import cli


def main(argv: Sequence[str] | None = None) -> int:
    flags = cli.parser("convert", __doc__)
    add = flags.add_argument
    add(
        "--source",
        required=True,
        metavar="MODEL",
        help="hf://OWNER/NAME[@REVISION], or a folder in transformers' layout",
    )
    add("--output", required=True, metavar="DIR", help="a new folder, or an earlier conversion")
    cli.add_overwrite_flag(flags)
    return cli.run(flags, _convert, argv)


def _convert(flags: argparse.Namespace) -> None:
    from rnnt.pretrained.converting import convert

    convert(flags.source, flags.output, flags.overwrite)


if __name__ == "__main__":
    sys.exit(main())
