"""Prints what is said in audio files, or in raw 16-bit mono PCM on standard input.

examples:
  rnnt transcribe --model_dir=runs/demo clip.wav
  rnnt transcribe --model_dir=runs/an4 --format=json --nbest=4 *.flac
  rnnt transcribe --model_dir=exports/an4 --format=srt lecture.mp3 > lecture.srt
  arecord -q -t raw -f S16_LE -c 1 -r 16000 | rnnt transcribe --model_dir=runs/live --stream -
"""

import argparse
import contextlib
import dataclasses
import io
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, cast

from rnnt.config import cli
from rnnt.errors import UserError

if TYPE_CHECKING:
    from rnnt.inference import Recognizer, Transcript
    from rnnt.inference.output import Output

_log = logging.getLogger("rnnt.transcribe")


def main(argv: Sequence[str] | None = None) -> int:
    flags = cli.parser("transcribe", __doc__)
    add = flags.add_argument
    add("files", nargs="+", metavar="FILE", help="audio files of any length; - is standard input")
    cli.add_model_flags(flags)
    cli.add_transcript_flags(flags, default_format="text")
    add("--stream", action="store_true", help="recognise chunk by chunk, and print words as they are heard")
    add("--sample_rate", type=int, metavar="HZ", help="of standard input (default: the model's)")
    cli.add_search_flags(flags)
    cli.add_override_flags(flags)
    return cli.run(flags, _transcribe, argv)


def _transcribe(flags: argparse.Namespace) -> None:
    _check(flags)
    from rnnt.decoding import SearchOptions
    from rnnt.inference import Recognizer
    from rnnt.inference.output import Output

    output = Output(flags.format, flags.output_dir, len(flags.files))
    search = dataclasses.asdict(SearchOptions.from_flags(flags))
    recognizer = Recognizer.load(
        flags.model_dir, flags.checkpoint, flags.gin_param, segment_seconds=flags.segment_seconds, **search
    )
    results = _streamed(recognizer, flags, output) if flags.stream else _batched(recognizer, flags)
    failures = 0
    for result, path, name in zip(results, flags.files, _names(flags.files), strict=True):
        if isinstance(result, UserError):
            failures += 1
            output.write_failure({"file": path}, result)
            if len(flags.files) == 1:
                raise result
            _log.error("%s", result)
        else:
            output.write(name, {"file": path}, result)
    if failures:
        raise UserError(f"{failures:,} of {len(flags.files):,} files could not be transcribed; see above.")


def _check(flags: argparse.Namespace) -> None:
    if flags.nbest is not None and flags.format != "json":
        raise UserError(f"--format={flags.format} has room for one transcript. Pass --format=json with --nbest.")
    if flags.files.count("-") > 1:
        raise UserError("Standard input can be read only once. Give - once.")
    if flags.sample_rate is not None and "-" not in flags.files:
        raise UserError("--sample_rate describes standard input, and files state their own. Leave it out.")


def _names(paths: Sequence[str]) -> list[str]:
    """The files' stems, or their paths if two stems are alike."""
    stems = ["stdin" if path == "-" else PurePath(path).stem for path in paths]
    return stems if len(set(stems)) == len(set(paths)) else list(paths)


def _batched(recognizer: "Recognizer", flags: argparse.Namespace) -> "Iterator[Transcript | UserError]":
    from rnnt.inference.pipe import spooled

    rate = recognizer.sample_rate if flags.sample_rate is None else flags.sample_rate
    with spooled(_stdin(), rate) if "-" in flags.files else contextlib.nullcontext("") as piped:
        yield from recognizer.transcribe_many([piped if path == "-" else path for path in flags.files])


def _streamed(
    recognizer: "Recognizer", flags: argparse.Namespace, output: "Output"
) -> "Iterator[Transcript | UserError]":
    from rnnt.data.audio.reading import read_blocks
    from rnnt.inference.pipe import read_pcm

    for path in flags.files:
        stream = recognizer.stream(flags.sample_rate if path == "-" else None)
        try:
            for block in read_pcm(_stdin()) if path == "-" else read_blocks(path, recognizer.sample_rate):
                output.write_partial({"file": path}, stream.feed(block))
        except UserError as error:
            yield error
        except KeyboardInterrupt:  # That is how a microphone's recording ends.
            yield stream.finish()
            raise
        else:
            yield stream.finish()


def _stdin() -> io.BufferedIOBase:
    if sys.stdin.isatty():
        raise UserError("- stands for audio on standard input, which is a terminal. Pipe raw 16-bit PCM into it.")
    return cast(io.BufferedIOBase, sys.stdin.buffer)


if __name__ == "__main__":
    sys.exit(main())
