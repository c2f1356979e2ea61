"""Word and character error rates. In a script without spaces, each character counts as a word."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from rnnt.data.scripts import split_words, without_optional_spaces


class WordPair(NamedTuple):
    """A column of an alignment. A deletion has no hypothesis, and an insertion no reference."""

    reference: str | None
    hypothesis: str | None


@dataclasses.dataclass(frozen=True)
class Alternative:
    """One of the n best texts.

    Attributes:
        text: The whole transcript.
        score: Its natural log-probability, plus what a language model, hotwords and the token bonus add.
    """

    text: str
    score: float


@dataclasses.dataclass(frozen=True)
class Scored:
    """One utterance's result. All texts are normalised.

    Attributes:
        loss: None if the utterance was decoded in segments.
        nbest: The hypothesis and its runners-up, if they were asked for.
    """

    id: str
    speaker: str | None
    reference: str
    hypothesis: str
    loss: float | None
    nbest: tuple[Alternative, ...] = ()

    @property
    def words(self) -> int:
        """How many the reference has."""
        return len(split_words(self.reference))

    @property
    def word_errors(self) -> int:
        return Levenshtein.distance(split_words(self.reference), split_words(self.hypothesis))

    @property
    def oracle_errors(self) -> int:
        """The word errors of whichever of the n best has fewest."""
        errors = (Levenshtein.distance(split_words(self.reference), split_words(each.text)) for each in self.nbest)
        return min(errors, default=self.word_errors)

    @property
    def alignment(self) -> list[WordPair]:
        """The words of both texts, paired with the fewest errors."""
        reference, hypothesis = split_words(self.reference), split_words(self.hypothesis)
        return [
            WordPair(*pair)
            for span in Levenshtein.opcodes(reference, hypothesis)
            for pair in itertools.zip_longest(
                reference[span.src_start : span.src_end], hypothesis[span.dest_start : span.dest_end]
            )
        ]


def summarize(results: Sequence[Scored]) -> dict[str, float]:
    """The mean loss, and errors over the whole set as fractions. Spaces count in scripts that need them."""
    words = sum(result.words for result in results)
    texts = [(without_optional_spaces(r.reference), without_optional_spaces(r.hypothesis)) for r in results]
    characters = sum(len(reference) for reference, _ in texts)
    losses = [result.loss for result in results if result.loss is not None]
    return {
        "loss": sum(losses) / len(losses) if losses else math.nan if results else 0.0,
        "wer": sum(result.word_errors for result in results) / max(words, 1),
        "cer": sum(Levenshtein.distance(*pair) for pair in texts) / max(characters, 1),
        "utterances": len(results),
        "words": words,
    }
