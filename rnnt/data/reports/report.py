"""The full check of a corpus, which decodes every clip, and the report of what it holds."""

import dataclasses
import functools
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rnnt.data.audio import reading as audio
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.problems import BadRow, Problem
from rnnt.data.sources.cache import Cache
from rnnt.system import files, parallel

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
