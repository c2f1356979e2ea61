"""What `rnnt prepare` and the start of training check in a corpus, and print about it."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import re
import sys
import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnt.data.audio import read as audio
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.problems import BadRow, Problem, count_problems, list_problems, origin_files, refuse_or_skip
from rnnt.data.shards import check_destination, write_shards
from rnnt.data.sources.audio_paths import absolute
from rnnt.data.sources.load import require_utterances, scan_corpus
from rnnt.data.sources.manifest import manifest_line
from rnnt.data.tokenizers import Tokenizer
from rnnt.errors import UserError
from rnnt.system import files, parallel
from rnnt.system.cache import Cache
from rnnt.system.outputs import Outputs, is_standard_output, is_stream

_log = logging.getLogger(__name__)


_BIN_STARTS = (0, 1, 2, 4, 6, 8, 10, 15, 20, 30, 60)
_BAR_WIDTH = 40
_CHARACTERS_SHOWN = 200
_SILENCE = 2.0**-24  # Less than a step of 24 bits. Lossy codecs do not give exact zeros back.
_TAG = re.compile(r"\[[^][]*\]|<[^<>]*>")


@dataclasses.dataclass(frozen=True)
class Report:
    """What a corpus holds.

    Attributes:
        corpus: The good utterances.
        sample_rates: How many of them have each rate.
        problems: Of the other rows.
        warnings: What is wrong with the audio of utterances that can be used all the same.
    """

    corpus: Corpus
    sample_rates: Counter[int]
    problems: list[Problem]
    warnings: list[Problem]

    def as_dict(self) -> dict[str, Any]:
        """Returns what `rnnt prepare --json` prints."""
        durations = self.corpus.durations
        counts = np.histogram(durations, [*_BIN_STARTS, np.inf])[0].tolist()
        bins = zip(_BIN_STARTS, [*_BIN_STARTS[1:], None], counts, strict=True)
        return {
            "utterances": len(self.corpus),
            "hours": float(durations.sum()) / 3600,
            "speakers": len({utterance.speaker for utterance in self.corpus} - {None}),
            "empty_transcripts": sum(not text.strip() for text in self.corpus.texts()),
            "lengths": [{"from": start, "to": stop, "utterances": count} for start, stop, count in bins],
            "sample_rates": {str(rate): count for rate, count in self.sample_rates.most_common()},
            "characters": dict(count_characters(self.corpus.texts()).most_common()),
            "problems": [problem._asdict() for problem in self.problems],
            "warnings": [warning._asdict() for warning in self.warnings],
        }

    def as_text(self) -> str:
        """Returns what `rnnt prepare` prints."""
        facts = self.as_dict()
        rates = ", ".join(f"{rate} Hz ({count:,})" for rate, count in facts["sample_rates"].items())
        return "\n".join(
            [
                f"Utterances:   {facts['utterances']:,} ({facts['empty_transcripts']:,} without words)",
                f"Hours:        {facts['hours']:,.3f}",
                f"Speakers:     {facts['speakers'] or 'not given'}",
                f"Sample rates: {rates}",
                f"Problems:     {len(self.problems):,}",
                f"Warnings:     {len(self.warnings):,}",
                "Lengths:",
                *_histogram(facts["lengths"]),
                f"Characters ({len(facts['characters']):,}, most frequent first):",
                *_inventory(facts["characters"]),
            ]
        )


def inspect_corpus(corpus: Corpus, problems: list[Problem], verified: Cache | None = None) -> Report:
    """Decodes every utterance, and adds those that fail to `problems`. Those cached in `verified` are skipped."""
    checks = parallel.thread_map(lambda utterance: _check(utterance, verified), corpus)
    good, rates, problems, warnings = [], Counter[int](), list(problems), list[Problem]()
    for rate, faults in parallel.progress(checks, "Checking", "clips", len(corpus)):
        good.append(bool(rate))
        rates.update([rate] if rate else [])
        (warnings if rate else problems).extend(faults)
    return Report(corpus.select(good), rates, problems, warnings)


class _Check(NamedTuple):
    """A good utterance's sample rate and its warnings, or 0 and a bad one's problem."""

    rate: int
    faults: list[Problem]


def _check(utterance: Utterance, verified: Cache | None) -> _Check:
    decode = functools.cache(lambda: _decode(utterance))
    if verified is None:
        return decode()
    stamp = utterance.row_audio or files.stat(utterance.audio_filepath)
    key = utterance.audio_key, utterance.duration, _has_words(utterance), stamp, audio.READER_VERSION
    rate = int(verified.get(key, lambda: 0 if decode().faults else decode().rate))
    return _Check(rate, []) if rate else decode()


def _decode(utterance: Utterance) -> _Check:
    warnings, low, high = dict[str, str](), np.inf, -np.inf

    def warn(kind: str, message: str) -> None:
        warnings.setdefault(kind, message)

    try:
        with audio.open_utterance(utterance, warn) as (blocks, rate):
            for block in blocks:
                low, high = block.min(initial=low), block.max(initial=high)
    except BadRow as bad:
        return _Check(0, [bad.problem])
    if high - low < _SILENCE and _has_words(utterance):
        name = utterance.audio_filepath or "the audio"
        message = f"{name} holds only digital silence, but the row has a transcript. Check the clip and channel."
        return _Check(0, [Problem(utterance.origin, "silent audio", message)])
    return _Check(rate, [Problem(utterance.origin, *warning) for warning in warnings.items()])


def _has_words(utterance: Utterance) -> bool:
    return any(map(str.isalnum, _TAG.sub("", utterance.text)))


def count_characters(texts: Iterable[str]) -> Counter[str]:
    """Counts each character of all the texts, several times faster than `Counter` does."""
    counts: Counter[str] = Counter()
    for block in parallel.blocks(texts, 4096):
        codes = np.frombuffer("".join(block).encode("utf-32-le", "surrogatepass"), "<u4")
        totals = np.bincount(codes)
        counts.update({chr(code): int(totals[code]) for code in np.flatnonzero(totals).tolist()})
    return counts


def show_character(character: str) -> str:
    """The character itself, or its code where it would be invisible or would cling to its neighbour."""
    return f"U+{ord(character):04X}" if unicodedata.category(character)[0] in "CMZ" else character


def _histogram(bins: list[dict[str, Any]]) -> list[str]:
    used = [index for index, entry in enumerate(bins) if entry["utterances"]]
    tallest = max(entry["utterances"] for entry in bins)
    lines = []
    for entry in bins[used[0] : used[-1] + 1] if used else []:
        span = f"{entry['from']} s or more" if entry["to"] is None else f"{entry['from']} to {entry['to']} s"
        bar = "#" * -(-_BAR_WIDTH * entry["utterances"] // tallest)
        lines.append(f"  {span:>12} {entry['utterances']:>10,} {bar}".rstrip())
    return lines


def _inventory(characters: dict[str, int]) -> list[str]:
    entries = [f"{show_character(character)}:{count}" for character, count in characters.items()]
    if len(entries) > _CHARACTERS_SHOWN:
        entries[_CHARACTERS_SHOWN:] = ["and more, which --json lists"]
    return textwrap.wrap("  ".join(entries), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


_EXAMPLES = 10
_FIX = "Change the text, the TextNormalizer or the tokenizer."


def audit_training_data(
    train: Corpus,
    evaluation: Mapping[str, Corpus],
    normalizer: Callable[[str], str],
    tokenizer: Tokenizer,
    fix: str | None = None,
) -> list[str]:
    """Warns of characters that the tokenizer cannot write, and of utterances or speakers that are not held out.

    Args:
        train: The training corpus.
        evaluation: The evaluation sets by name.
        normalizer: From a transcript as given to the text that is tokenized.
        tokenizer: Already trained or loaded.
        fix: What to advise about characters of the training corpus, if not to change the text or the tokenizer.

    Returns:
        The warnings, for the caller to log.
    """
    warnings = list(_unwritable("The training data", train, normalizer, tokenizer, fix or _FIX))
    for name, corpus in evaluation.items():
        warnings += _unwritable(f"The evaluation set {name!r}", corpus, normalizer, tokenizer, _FIX)
    return warnings + list(_shared(train, evaluation))


def _unwritable(
    name: str, corpus: Corpus, normalizer: Callable[[str], str], tokenizer: Tokenizer, fix: str
) -> Iterator[str]:
    counts = count_characters(map(normalizer, corpus.texts()))
    lost = tokenizer.missing(character for character, _ in counts.most_common())
    if lost:
        first = next(utterance for utterance in corpus if lost[0] in normalizer(utterance.text))
        listing = _some([f"{show_character(character)} ({counts[character]:,})" for character in lost])
        yield (
            f"{name} has characters that the tokenizer cannot write, so their words will always be wrong: {listing}. "
            f"The first is at {first.origin}. {fix}"
        )


def _keys(utterance: Utterance) -> tuple[object, ...]:
    """An utterance is known by its audio or, in a copy or a shard, by its id, text and duration together."""
    return utterance.audio_key, (utterance.id, utterance.text, round(100 * utterance.duration))


def _shared(train: Corpus, evaluation: Mapping[str, Corpus]) -> Iterator[str]:
    """Indexes the evaluation sets, which are small, and passes over the training data once."""
    places = defaultdict(list)
    for name, corpus in evaluation.items():
        for row, utterance in enumerate(corpus):
            for key in _keys(utterance):
                places[key].append((name, row))
    twins: dict[str, dict[int, str]] = {name: {} for name in evaluation}
    speakers = set()
    for utterance in train if evaluation else ():
        speakers.add(utterance.speaker)
        for key in _keys(utterance):
            for name, row in places.get(key, ()):
                twins[name].setdefault(row, utterance.origin)
    for name, corpus in evaluation.items():
        yield from _shared_utterances(name, corpus, twins[name])
        yield from _shared_speakers(name, corpus, speakers)


def _shared_utterances(name: str, corpus: Corpus, twins: dict[int, str]) -> Iterator[str]:
    if twins:
        row = min(twins)
        yield (
            f"{len(twins):,} of the {len(corpus):,} utterances of the evaluation set {name!r} are also trained on, "
            f"which flatters its error rate. The first is at {corpus[row].origin} and at {twins[row]}."
        )


def _shared_speakers(name: str, corpus: Corpus, trained: set[str | None]) -> Iterator[str]:
    speakers = {utterance.speaker for utterance in corpus if utterance.speaker}
    if shared := sorted(speaker for speaker in speakers if speaker in trained):
        yield (
            f"{len(shared):,} of the {len(speakers):,} speakers of the evaluation set {name!r} are also trained on, "
            f"so it says less about new voices: {_some([f'{speaker:.24}' for speaker in shared])}."
        )


def _some(items: list[str]) -> str:
    return ", ".join(items[:_EXAMPLES]) + (f" and {len(items) - _EXAMPLES:,} more" if len(items) > _EXAMPLES else "")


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
