"""Transcripts in the style of a model that writes capitals and punctuation."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence

# A lone "i" is a word in Polish, Swedish or Italian too, so it gets its capital only beside one of these.
_ENGLISH = frozenset("the and that you was have with is it of what when can but know think would will not this".split())  # noqa: SIM905
_PRONOUN, _CONTRACTED_PRONOUN = re.compile(r"(?<!\S)i(?!\S)"), re.compile(r"(?<!\S)i(?='(?:m|d|ll|ve)\b)")
_SENTENCE_START = re.compile(r"(?:^|[.?!]\s)\W*\w")
_WITHIN_WORDS = "'\u2019-"


@dataclasses.dataclass(frozen=True)
class SentenceStyle:
    """Rewrites a transcript that lacks the case or the punctuation that a model writes, and leaves any other alone.

    Otherwise the model would spend its training on a new spelling: in capitals, most words are one token a letter.

    Attributes:
        capitals: Whether text that is all in one case becomes lower case, with a capital at each sentence's start.
        full_stop: Whether text without punctuation gets a full stop.
    """

    capitals: bool
    full_stop: bool

    @classmethod
    def of(cls, pieces: Sequence[str]) -> "SentenceStyle":
        """Returns the style that a vocabulary can write."""
        letters = "".join(piece for piece in pieces if not piece.startswith("<"))
        return cls(capitals=letters != letters.lower() and letters != letters.upper(), full_stop="." in letters)

    def __call__(self, text: str) -> str:
        if self.capitals and (text.isupper() or text.islower()):
            text = _CONTRACTED_PRONOUN.sub("I", text.lower())
            text = text if _ENGLISH.isdisjoint(text.split()) else _PRONOUN.sub("I", text)
            text = _SENTENCE_START.sub(lambda start: start[0][:-1] + start[0][-1].title(), text)
        has_case = text.lower() != text.upper()  # Other scripts have other stops.
        return f"{text}." if self.full_stop and has_case and not any(map(_is_punctuation, text)) else text

    def describe(self, texts: Iterable[str]) -> str | None:
        """Says what becomes of a corpus's normalised transcripts, unless they all stay as they are."""
        total, changed, example = 0, 0, ""
        for text in texts:
            total += 1
            if (styled := self(text)) != text:
                changed, example = changed + 1, example or f"{text[:80]!r} as {styled[:81]!r}"
        if not changed:
            return None
        return (
            f"{changed:,} of the {total:,} transcripts lack the case or punctuation that the model writes, so they "
            f"are learnt as sentences ({example}). --gin.ModelRecipe.sentence_style=False leaves them as they are."
        )


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P") and character not in _WITHIN_WORDS
