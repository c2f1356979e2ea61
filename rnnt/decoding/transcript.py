"""What recognition returns: a text, and its words with their times."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

from rnnt.scoring.error_rates import Alternative


@dataclasses.dataclass(frozen=True)
class Word:
    """A word with its punctuation, and when it was emitted.

    In a script without spaces it is one character, or the few that one token spells.

    Attributes:
        word: Its text. It holds a space only where the model wrote one before or after a punctuation mark.
        start: Seconds from the start of the recording to the frame of its first token.
        end: Seconds to the end of its last token, which lasts one frame or the duration that a TDT model gave it.
            Punctuation counts for neither time.
        confidence: The product of its tokens' probabilities, from 0 to 1. It ranks words, but is not calibrated.
        separator: What stands between the word before and this one: a space, or nothing.
    """

    word: str
    start: float
    end: float
    confidence: float
    separator: ClassVar[str] = " "


class JoinedWord(Word):
    """A word that follows the one before it without a space."""

    separator = ""


def join_words(words: Iterable[Word]) -> str:
    """The text that `words` make."""
    return "".join(word.separator + word.word for word in words).removeprefix(" ")


@dataclasses.dataclass(frozen=True)
class Transcript:
    """The text of a recording.

    Attributes:
        text: The words, with the spaces that the model wrote between them.
        words: In order.
        nbest: With the `nbest` option, the best texts in order, this one first.
        is_endpoint: From a stream, whether an utterance ended within the block that it was just fed.
    """

    text: str
    words: tuple[Word, ...]
    nbest: tuple[Alternative, ...] = ()
    is_endpoint: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def of(cls, words: Iterable[Word], nbest: Iterable[Alternative] = ()) -> "Transcript":
        """Makes the transcript whose text is `words`, with the alternatives `nbest`."""
        words = tuple(words)
        return cls(join_words(words), words, tuple(nbest))


def best_continuations(before: Sequence[Alternative], after: Sequence[Alternative], count: int) -> list[Alternative]:
    """The `count` best texts of two stretches of audio in a row. A text that arises twice keeps its better score."""
    scores: dict[str, float] = {}
    for head, tail in itertools.product(before, after):
        text = f"{head.text} {tail.text}".strip()
        scores[text] = max(scores.get(text, -math.inf), head.score + tail.score)
    return [Alternative(text, scores[text]) for text in heapq.nlargest(count, scores, key=scores.__getitem__)]
