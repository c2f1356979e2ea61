"""What the commands share: common flags, logging to standard error, and failures as exit codes."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence

from rnnt.errors import Failure
from rnnt.system import environment


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"rnnt {name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def add_override_flags(flags: argparse.ArgumentParser) -> None:
    flags.add_argument(
        "--gin_param",
        "--gin_bindings",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a gin binding that overrides the config; repeatable; also written --gin.NAME=VALUE",
    )


def add_corpus_flags(flags: argparse.ArgumentParser) -> None:
    flags.add_argument("--audio_root", metavar="DIR", help="where the audio is, if the manifest's paths miss it")
    flags.add_argument("--skip_bad", action="store_true", help="leave out and count bad rows, rather than stop")


def add_devices_flag(flags: argparse.ArgumentParser) -> None:
    flags.add_argument("--devices", default="auto", help="auto (default), cpu, cpu:2, gpu:0,1, tpu:NAME or slurm")


def add_model_flags(flags: argparse.ArgumentParser) -> None:
    flags.add_argument("--model_dir", required=True, metavar="DIR", help="a run folder")
    flags.add_argument(
        "--checkpoint",
        metavar="WHICH",
        help="best, last, a step, average:N or average-best:N (default: best if the run was evaluated, else last)",
    )


def add_search_flags(flags: argparse.ArgumentParser) -> None:
    """The fields of `SearchOptions`."""
    add = flags.add_argument_group("search", "By default the run's own search, which is usually greedy.").add_argument
    add("--beam", type=int, metavar="N", help="hypotheses kept (default: 4 with --nbest, --lm or --hotwords)")
    add("--nbest", type=int, metavar="N", help="give the N best transcripts")
    add("--lm", metavar="FILE", help="an ARPA n-gram model over the run's tokens, as `rnnt lm` writes it")
    add("--lm_weight", type=float, metavar="W", help="the weight of its log-probabilities (default: 0.3)")
    add("--hotwords", metavar="FILE", help="words or phrases to favour, one on each line")
    add("--hotword_weight", type=float, metavar="W", help="the bonus for each of their tokens (default: 2)")
    add("--chunk_ms", type=float, metavar="MS", help="a streaming model's attention chunk, and so its latency")


def add_transcript_flags(flags: argparse.ArgumentParser, default_format: str, more: Sequence[str] = ()) -> None:
    add = flags.add_argument
    formats = ["text", "json", "srt", "vtt", "ctm", *more]
    add("--format", choices=formats, default=default_format, help=f"(default: {default_format})")
    add("--output_dir", metavar="DIR", help="write a file for each recording, rather than print")
    add("--segment_seconds", type=float, metavar="S", help="cut longer recordings (default: as suits the training)")


def run(
    flags: argparse.ArgumentParser, command: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """Parses the flags, calls `command` with them, and returns the exit code."""
    words = sys.argv[1:] if argv is None else argv
    arguments = flags.parse_args([word.replace("--gin.", "--gin_param=", word.startswith("--gin.")) for word in words])
    environment.set_defaults()
    _log_to_stderr()
    try:
        command(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again at exit.
        return 141
    except (Failure, OSError) as failure:
        print(f"{flags.prog}: {failure}", file=sys.stderr)
        return failure.exit_code if isinstance(failure, Failure) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _log_to_stderr() -> None:
    logger = logging.getLogger("rnnt")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
