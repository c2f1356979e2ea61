"""The full check of a corpus, which decodes every clip, and the report of what it holds."""

import dataclasses
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from rnnt.data.audio import reading as audio
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.problems import BadRow, Problem
from rnnt.data.sources.cache import Cache
from rnnt.system import files, parallel

_BIN_STARTS = (0, 1, 2, 4, 6, 8, 10, 15, 20, 30, 60)
_BAR_WIDTH = 40
_CHARACTERS_SHOWN = 200


@dataclasses.dataclass(frozen=True)
class Report:
    """The good utterances of a corpus, how many have each sample rate, and the problems of the others."""

    corpus: Corpus
    sample_rates: Counter[int]
    problems: list[Problem]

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
                "Lengths:",
                *_histogram(facts["lengths"]),
                f"Characters ({len(facts['characters']):,}, most frequent first):",
                *_inventory(facts["characters"]),
            ]
        )


def inspect_corpus(corpus: Corpus, problems: list[Problem], verified: Cache | None = None) -> Report:
    """Decodes every utterance, and adds those that fail to `problems`. Those cached in `verified` are skipped."""

    def sample_rate(utterance: Utterance) -> int | Problem:
        try:
            if verified is None:
                return audio.read_native(utterance)[1]
            key = utterance.audio_key, utterance.duration, utterance.row_audio or files.stat(utterance.audio_filepath)
            return int(verified.get(key, lambda: audio.read_native(utterance)[1]))
        except BadRow as bad:
            return bad.problem

    results = list(parallel.progress(parallel.thread_map(sample_rate, corpus), "Checking", "clips", len(corpus)))
    good = corpus.select([not isinstance(result, Problem) for result in results])
    rates = Counter(result for result in results if not isinstance(result, Problem))
    return Report(good, rates, problems + [result for result in results if isinstance(result, Problem)])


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
