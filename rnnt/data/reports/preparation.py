"""What `rnnt.prepare` does: check a corpus, report on it, and write it out."""

import contextlib
import json
import logging
import os
import sys

from rnnt.data.corpus import Corpus
from rnnt.data.problems import refuse_or_skip
from rnnt.data.reports.report import inspect_corpus
from rnnt.data.shards import check_destination, write_shards
from rnnt.data.sources.cache import Cache
from rnnt.data.sources.loading import require_utterances, scan_corpus
from rnnt.data.sources.locate import absolute
from rnnt.data.writer import manifest_line, write_manifest
from rnnt.errors import UserError
from rnnt.system import files

_log = logging.getLogger(__name__)


def prepare(
    data: list[str], output: str | None, *, shards: int | None, audio_root: str | None, skip_bad: bool, as_json: bool
) -> None:
    """Prints the report, and then writes `output` unless a bad row stops it.

    Args:
        data: Paths or globs of corpora.
        output: A manifest, "-" for standard output, a folder of shards, or None. It gets every extra column.
        shards: The number of shards, if `output` is a folder.
        audio_root: Where the audio is, if the paths in `data` miss it.
        skip_bad: Whether bad rows are left out, rather than an error.
        as_json: Whether the report is one JSON object, rather than text.

    Raises:
        UserError: If the arguments conflict, or there are bad rows or no good ones.
    """
    output = output and files.resolve(output)
    _check_flags(data, output, shards, as_json)
    corpus, problems = scan_corpus(data, audio_root, columns=None if output else ())
    if output and corpus:
        _check_output(corpus, output, shards)
    # A restarted run of --shards does not decode everything again. A plain check always does.
    with Cache("verified", absolute(output)) if output and shards else contextlib.nullcontext() as verified:
        report = inspect_corpus(corpus, problems, verified)
    if as_json:
        print(json.dumps(report.as_dict()))
    elif report.corpus:
        print(report.as_text(), file=sys.stderr if output == "-" else sys.stdout)
    sys.stdout.flush()
    refuse_or_skip(report.problems, skip_bad, shown=len(report.problems))
    require_utterances(report.corpus, data)
    if output:
        _write(report.corpus, output, shards)


def _check_flags(data: list[str], output: str | None, shards: int | None, as_json: bool) -> None:
    if output == "-" and as_json:
        raise UserError("--json and --output - would share standard output. Drop one, or write to a file.")
    if shards is not None and output in (None, "", "-"):
        raise UserError("--shards needs a folder to write to. Add --output DIR.")
    if output and output != "-" and shards is None:
        if not output.endswith((".jsonl", ".json")) or files.is_dir(output):
            raise UserError(f"--output is {output}. Give a .jsonl file, or -, or a folder together with --shards N.")
        if _real(output) in (_real(files.resolve(path)) for path in data):
            raise UserError(f"--output would overwrite {output}, which is being read. Give another name.")


def _real(path: str) -> str:
    return path if files.is_remote(path) else os.path.realpath(path)


def _check_output(corpus: Corpus, output: str, shards: int | None) -> None:
    if shards is not None:
        check_destination(corpus, output, shards)
    elif any(utterance.record for utterance in corpus):
        raise UserError("A manifest cannot point into shards. Use their folder as it is, or add --shards N.")


def _write(corpus: Corpus, output: str, shards: int | None) -> None:
    if output == "-":
        sys.stdout.buffer.writelines(map(manifest_line, corpus))
        sys.stdout.buffer.flush()
        return
    if shards is None:
        write_manifest(corpus, output)
    else:
        write_shards(corpus, output, shards)
    _log.info("Wrote %s utterances to %s.", f"{len(corpus):,}", output)
