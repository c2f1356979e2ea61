"""Says whether two models differ on a corpus by more than chance. A and B are files from `rnnt evaluate --output`.

examples:
  rnnt compare before.jsonl after.jsonl
  rnnt compare before.jsonl after.jsonl --show=20
  rnnt compare before.jsonl after.jsonl --json
"""

import argparse
import sys
from collections.abc import Sequence

from rnnt.cli import command


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `rnnt compare` with the words `argv`, by default those of this process, and returns the exit code."""
    flags = command.parser("compare", __doc__)
    flags.add_argument("a", metavar="A.jsonl", help="the baseline's results")
    flags.add_argument("b", metavar="B.jsonl", help="the other model's, on the same utterances")
    flags.add_argument("--json", action="store_true", help="print the comparison as one JSON object")
    flags.add_argument(
        "--show",
        type=command.count,
        default=3,
        metavar="N",
        help="list the N utterances that improved most, and the N that worsened most (default: 3)",
    )
    return command.run(flags, _compare, argv)


def _compare(flags: argparse.Namespace) -> None:
    from rnnt.metrics import json_line
    from rnnt.scoring.comparison import compare, describe_comparison, read_pairs

    pairs = read_pairs(flags.a, flags.b)
    comparison = {"files": [flags.a, flags.b], **compare(pairs, flags.show)}
    if flags.json:
        sys.stdout.write(json_line(comparison))
    else:
        print("\n".join(describe_comparison(comparison)))


if __name__ == "__main__":
    sys.exit(main())
