"""Estimates an n-gram model by interpolated, modified Kneser-Ney smoothing (Chen and Goodman 1998), in memory."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rnnt.data.tokenizers import UNKNOWN
from rnnt.decoding.fusion.arpa import END, NEVER, START, Section

_log = logging.getLogger(__name__)

Ngram = tuple[str, ...]

_FIXED_DISCOUNTS = (0.0, 0.5, 1.0, 1.5)  # Those of lmplz --discount_fallback.


def estimate(sentences: Iterable[Sequence[str]], order: int, vocabulary: Iterable[str]) -> list[Section]:
    """A section of an ARPA file for each order. Words of `vocabulary` that the text lacks get a probability too."""
    counts = _adjusted_counts(sentences, order)
    counts[0].update({(word,): 0 for word in {*vocabulary, END, UNKNOWN} - {START}})
    levels: list[dict[Ngram, float]] = [{(): 1 / len(counts[0])}]
    backoffs: dict[Ngram, float] = {}
    for length, level in enumerate(counts, 1):
        probabilities, shares = _interpolate(level, _discounts(level, length), levels[-1])
        levels.append(probabilities)
        backoffs |= shares
    levels[1][START,] = 0.0
    return [
        {ngram: (math.log10(p) if p else NEVER, math.log10(backoffs.get(ngram, 1))) for ngram, p in level.items()}
        for level in levels[1:]
    ]


def _adjusted_counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Ngram]]:
    """How often each n-gram occurs if no word can extend it to the left, and else how many different words do."""
    counts: list[Counter[Ngram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        words = (START, *sentence, END)
        for stop in range(2, len(words) + 1):
            ngram = words[max(stop - order, 0) : stop]
            counts[len(ngram) - 1][ngram] += 1
    for length in range(order - 1, 0, -1):
        counts[length - 1].update(ngram[1:] for ngram in counts[length])
    return counts


def _discounts(counts: Mapping[Ngram, int], length: int) -> Sequence[float]:
    """What is taken from a count of 0, 1, 2, and 3 or more."""
    seen = Counter(counts.values())
    if seen[1] and seen[2] and seen[3]:
        ratio = seen[1] / (seen[1] + 2 * seen[2])
        discounts = [count - (count + 1) * ratio * seen[count + 1] / seen[count] for count in (1, 2, 3)]
        if min(discounts) > 0:
            return 0.0, *discounts
    _log.info("The %d-grams' counts give no valid discounts, so these are 0.5, 1 and 1.5.", length)
    return _FIXED_DISCOUNTS


def _interpolate(
    counts: Mapping[Ngram, int], discounts: Sequence[float], shorter: Mapping[Ngram, float]
) -> tuple[dict[Ngram, float], dict[Ngram, float]]:
    """The probability of each n-gram, and the share that each context leaves to the `shorter` ones."""
    totals: Counter[Ngram] = Counter()
    taken: dict[Ngram, float] = defaultdict(float)
    for ngram, count in counts.items():
        totals[ngram[:-1]] += count
        taken[ngram[:-1]] += discounts[min(count, 3)]
    probabilities = {
        ngram: (count - discounts[min(count, 3)] + taken[ngram[:-1]] * shorter[ngram[1:]]) / totals[ngram[:-1]]
        for ngram, count in counts.items()
    }
    return probabilities, {context: taken[context] / total for context, total in totals.items()}
