"""What `rnnt.prepare` does: check a corpus, report on it, and write it out."""

import contextlib
import itertools
import json
import logging
import sys

from rnnt.data.corpus import Corpus
from rnnt.data.problems import count_problems, list_problems, origin_files, refuse_or_skip
from rnnt.data.reports.report import inspect_corpus
from rnnt.data.shards import check_destination, write_shards
from rnnt.data.sources.cache import Cache
from rnnt.data.sources.loading import require_utterances, scan_corpus
from rnnt.data.sources.locate import absolute
from rnnt.data.writer import manifest_line
from rnnt.errors import UserError
from rnnt.system import files
from rnnt.system.outputs import Outputs, is_standard_output, is_stream

_log = logging.getLogger(__name__)


def prepare(
    data: list[str],
    output: str | None,
    *,
    shards: int | None,
    audio_root: str | None,
    skip_bad: bool,
    as_json: bool,
    overwrite: bool = False,
) -> None:
    """Prints the report, and then writes `output` unless a bad row stops it.

    Args:
        data: Paths or globs of corpora.
        output: A manifest, "-" for standard output, a folder of shards, or None. It gets every extra column.
        shards: The number of shards, if `output` is a folder.
        audio_root: Where the audio is, if the paths in `data` miss it.
        skip_bad: Whether bad rows are left out, rather than an error.
        as_json: Whether the report is one JSON object, rather than text.
        overwrite: Whether `output` may replace what this command did not write.

    Raises:
        UserError: If the arguments conflict, `output` may not be replaced, or there are bad rows or no good ones.
    """
    output = output and files.resolve(output)
    _check_flags(output, shards, as_json)
    corpus, problems = scan_corpus(data, audio_root, columns=None if output else ())
    origins = itertools.chain((utterance.origin for utterance in corpus), (problem.origin for problem in problems))
    outputs = Outputs("prepare", overwrite, itertools.chain(data, origin_files(origins)))
    if output and corpus and shards is not None:
        check_destination(corpus, output, shards, overwrite)
    elif output and corpus:
        _check_manifest(corpus, output, outputs)
    # A restarted run of --shards does not decode everything again. A plain check always does.
    with Cache("verified", absolute(output)) if output and shards else contextlib.nullcontext() as verified:
        report = inspect_corpus(corpus, problems, verified)
    if as_json:
        print(json.dumps(report.as_dict()))
    elif report.corpus:
        print(report.as_text(), file=sys.stderr if is_standard_output(output) else sys.stdout)
    sys.stdout.flush()
    if report.warnings:
        _log.warning("%s:\n%s", count_problems(report.warnings, "warning"), list_problems(report.warnings))
    refuse_or_skip(report.problems, skip_bad)
    require_utterances(report.corpus, data)
    if not output:
        return
    if shards is None:
        with outputs.open(output) as file:
            for utterance in report.corpus:
                file.write(manifest_line(utterance))
    else:
        write_shards(report.corpus, output, shards, overwrite=overwrite)
    if not is_standard_output(output):
        _log.info("Wrote %s utterances to %s.", f"{len(report.corpus):,}", output)


def _check_flags(output: str | None, shards: int | None, as_json: bool) -> None:
    if is_standard_output(output) and as_json:
        raise UserError("--json and --output - would share standard output. Drop one, or write to a file.")
    if shards is not None and output in (None, "", "-"):
        raise UserError("--shards needs a folder to write to. Add --output DIR.")
    is_file = output and shards is None and not is_stream(output)
    if output and is_file and (not output.endswith((".jsonl", ".json")) or files.is_dir(output)):
        raise UserError(f"--output is {output}. Give a .jsonl file, or -, or a folder together with --shards N.")


def _check_manifest(corpus: Corpus, output: str, outputs: Outputs) -> None:
    if any(utterance.record for utterance in corpus):
        raise UserError("A manifest cannot point into shards. Use their folder as it is, or add --shards N.")
    if any(utterance.row_audio for utterance in corpus):
        raise UserError("A manifest cannot point to audio within Parquet. Write a folder instead, with --shards N.")
    outputs.check(output, may_be_same=lambda start: any(start.startswith(manifest_line(row)) for row in corpus))
