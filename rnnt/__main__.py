"""RNN-Transducer speech recognition. `rnnt COMMAND` is the same as `python -m rnnt.COMMAND`.

commands:
  train       train a model, or resume a run
  evaluate    score a model on a corpus
  compare     say whether two evaluations differ by more than chance
  transcribe  print what is said in audio files
  align       find the times of known transcripts
  prepare     check a corpus, and write it as a manifest or as shards
  lm          build an n-gram language model for --lm
  export      write a SavedModel, TFLite or ONNX model
  convert     write a pretrained model as a run folder
  list        show the shipped configs, and each component's settings
  check       compare your GPUs' or TPU's results with the CPU's, and time them

examples:
  rnnt train --gin_file=demo.gin
  rnnt transcribe --model_dir=runs/demo rnnt://demo/sample.wav
  rnnt evaluate --help
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from rnnt import __version__

_COMMANDS = (
    "train",
    "evaluate",
    "compare",
    "transcribe",
    "align",
    "prepare",
    "lm",
    "export",
    "convert",
    "list",
    "check",
)


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    flags = argparse.ArgumentParser(
        prog="rnnt", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flags.add_argument("--version", action="version", version=__version__)
    flags.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of the above, followed by its flags")
    if not words:
        flags.print_help(sys.stderr)
        return 2
    command = flags.parse_args(words[:1]).command
    sys.path.append(os.getcwd())  # As with `python -m`, a config may import a module of the working folder.
    return importlib.import_module(f"rnnt.{command}").main(words[1:])


if __name__ == "__main__":
    sys.exit(main())
