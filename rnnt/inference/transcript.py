"""What recognition returns, and how tokens become words."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnnt.data.tokenizers import WORD_START, Tokenizer
from rnnt.inference.engine import Emissions
from rnnt.scoring.error_rates import Alternative


@dataclasses.dataclass(frozen=True)
class Word:
    """A word, and when it was emitted.

    Attributes:
        start: Seconds; the start of the frame of its first token.
        end: The end of the frame of its last token.
        confidence: The product of its tokens' probabilities. It ranks words, but is not calibrated.
    """

    word: str
    start: float
    end: float
    confidence: float


@dataclasses.dataclass(frozen=True)
class Transcript:
    """The text of a recording.

    Attributes:
        nbest: With the `nbest` option, the best texts in order, this one first.
    """

    text: str
    words: tuple[Word, ...]
    nbest: tuple[Alternative, ...] = ()

    @classmethod
    def of(cls, words: Iterable[Word], nbest: Iterable[Alternative] = ()) -> "Transcript":
        words = tuple(words)
        return cls(" ".join(word.word for word in words), words, tuple(nbest))


class Timeline(NamedTuple):
    """Where a clip's frames lie in its recording, in seconds."""

    frame_seconds: float
    start: float = 0.0
    end: float = math.inf

    def at(self, frame: int) -> float:
        return round(min(self.start + frame * self.frame_seconds, self.end), 3)


def word_spans(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[slice]:
    """Each word's tokens."""
    starts = [i for i, token in enumerate(tokens) if i == 0 or tokenizer.pieces[token].startswith(WORD_START)]
    return [slice(*bounds) for bounds in itertools.pairwise([*starts, len(tokens)])]


def timed_word(text: str, tokenizer: Tokenizer, found: Emissions, span: slice, timeline: Timeline) -> Word:
    frames = found.frames[span]
    # A bare word start stands for no sound, and may come as early as the end of the word before.
    silent = len(frames) > 1 and tokenizer.pieces[found.tokens[span][0]] == WORD_START
    confidence = round(math.exp(sum(found.log_probs[span])), 4)
    return Word(text, timeline.at(frames[silent]), timeline.at(frames[-1] + 1), confidence)


def assemble(tokenizer: Tokenizer, found: Emissions, timeline: Timeline) -> list[Word]:
    """Groups emitted tokens into words."""
    return [
        timed_word(text, tokenizer, found, span, timeline)
        for span in word_spans(tokenizer, found.tokens)
        for text in tokenizer.decode(found.tokens[span]).split()
    ]


def best_continuations(before: Sequence[Alternative], after: Sequence[Alternative], count: int) -> list[Alternative]:
    """The `count` best texts of two stretches of audio in a row. A text that arises twice keeps its better score."""
    scores: dict[str, float] = {}
    for head, tail in itertools.product(before, after):
        text = f"{head.text} {tail.text}".strip()
        scores[text] = max(scores.get(text, -math.inf), head.score + tail.score)
    return [Alternative(text, scores[text]) for text in heapq.nlargest(count, scores, key=scores.__getitem__)]
