"""How a hypothesis's tokens become words with times."""

import itertools
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnnt.data.tokenizers import WORD_START, Tokenizer
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.transcript import Word

# Not all of Unicode's "other punctuation": people pronounce % and &, and U+2047 stands for an unknown token.
_MARKS = frozenset(".,;:!?\"'¿¡…·。，、；：！？،؛؟।")
_BRACKETS_QUOTES_AND_DASHES = ("Ps", "Pe", "Pi", "Pf", "Pd")


class Timeline(NamedTuple):
    """Where a clip's encoder frames lie in its recording, in seconds."""

    frame_seconds: float
    start: float = 0.0
    end: float = math.inf

    def at(self, frame: int) -> float:
        """Returns the time at which a frame begins, but none after the clip's end."""
        return round(min(self.start + frame * self.frame_seconds, self.end), 3)


class WordSpan(NamedTuple):
    """A word's text, and which labels of a hypothesis spell it."""

    text: str
    labels: slice


def assemble_words(tokenizer: Tokenizer, hypothesis: Hypothesis, timeline: Timeline) -> list[Word]:
    """Groups the labels of a hypothesis into words, and gives each its times and confidence."""
    return [timed_word(tokenizer, hypothesis, span, timeline) for span in word_spans(tokenizer, hypothesis.tokens)]


def word_spans(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[WordSpan]:
    """Finds the words in a sequence of labels."""
    starts = [i for i, token in enumerate(tokens) if i == 0 or tokenizer.pieces[token].startswith(WORD_START)]
    slices = itertools.starmap(slice, itertools.pairwise([*starts, len(tokens)]))
    return attach_punctuation(
        WordSpan(text, part) for part in slices for text in tokenizer.decode(tokens[part]).split()
    )


def attach_punctuation(spans: Iterable[WordSpan]) -> list[WordSpan]:
    """Joins a mark that stands alone to the word before it, or to the next if it opens something or comes first."""
    words: list[WordSpan] = []
    waiting = False  # Whether the last of the words is only punctuation.
    for span in spans:
        is_mark = is_punctuation(span.text)
        if words and (waiting or (is_mark and not _opens(span.text))):
            last = words.pop()
            span = WordSpan(f"{last.text} {span.text}", slice(last.labels.start, span.labels.stop))
            waiting = waiting and is_mark
        else:
            waiting = is_mark
        words.append(span)
    return words


def timed_word(tokenizer: Tokenizer, hypothesis: Hypothesis, span: WordSpan, timeline: Timeline) -> Word:
    """Gives one word its times and confidence."""
    tokens, frames, log_probs, durations, _ = hypothesis.part(span.labels)
    # Punctuation and a bare word start stand for no sound. They are emitted anywhere in the pause beside the word.
    spoken = [i for i, token in enumerate(tokens) if not is_punctuation(tokenizer.pieces[token].strip(WORD_START))]
    first, last = (spoken[0], spoken[-1]) if spoken else (0, -1)
    end = frames[last] + max(durations[last], 1)
    return Word(span.text, timeline.at(frames[first]), timeline.at(end), round(math.exp(sum(log_probs)), 4))


def is_punctuation(text: str) -> bool:
    """Whether `text` has nothing in it that is pronounced."""
    return all(mark in _MARKS or unicodedata.category(mark) in _BRACKETS_QUOTES_AND_DASHES for mark in text)


def _opens(marks: str) -> bool:
    return marks[0] in "¿¡" or unicodedata.category(marks[0]) in ("Ps", "Pi")
