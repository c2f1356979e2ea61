"""A stream's labels as words and utterances."""

import bisect
import math
from collections.abc import Sequence

from rnnt.data.tokenizers import Tokenizer
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.transcript import Transcript, Word, best_continuations, join_words
from rnnt.decoding.words import Timeline, assemble_words, word_spans
from rnnt.inference.streaming.chunker import ChunkLabels
from rnnt.scoring.error_rates import Alternative


class StreamText:
    """What a stream has recognised. Times are in seconds from its start.

    Args:
        nbest: How many alternatives a result has, if any.
    """

    def __init__(self, tokenizer: Tokenizer, frame_seconds: float, nbest: int | None) -> None:
        self._tokenizer, self._nbest, self._timeline = tokenizer, nbest, Timeline(frame_seconds)
        self._words: list[Word] = []  # Those that are final and complete.
        self._open = Hypothesis([], [], [], [])  # The last final word, which the next token may continue.
        self._tentative: Sequence[Hypothesis] = ()  # What may follow it, best first.
        self._continues = False  # Whether the model has written words since it last started afresh.
        self._ended: list[Transcript] = []
        self._endpoint = self._forgotten = 0.0
        self._cached: Transcript | None = None

    def begin(self, start: float) -> None:
        """Says from when the frames of the next labels count."""
        self._timeline = Timeline(self._timeline.frame_seconds, start)

    def add(self, labels: ChunkLabels, first_frame: int) -> None:
        """Takes the labels of the chunk that starts on that frame."""
        final, *tentative = (
            each._replace(frames=[first_frame + frame for frame in each.frames])
            for each in (labels.final, *labels.tentative)
        )
        self._open, self._tentative = self._open.then(final), tentative
        if final.tokens:
            self._close(max((span.labels.start for span in word_spans(self._tokenizer, self._open.tokens)), default=0))
        if final.tokens or tentative:
            self._cached = None

    def limit(self, end: float) -> None:
        """Says where the model's audio ends, so that no word is timed after it."""
        self._timeline, self._cached = self._timeline._replace(end=end), None

    def settle(self) -> None:
        """Makes the best hypothesis final, before the model starts afresh."""
        self._open, self._tentative, self._cached = self._best(), (), None
        self._close(len(self._open.tokens))
        self._continues = False

    def last_label(self) -> float:
        """Returns when the last label ended, or infinity if there is none since the last endpoint."""
        best = self._best()
        if best.tokens:
            end = self._timeline.at(best.frames[-1] + max(best.durations[-1], 1))
        else:
            end = self._words[-1].end if self._words else 0.0
        return end if end > self._endpoint else math.inf

    def end_utterance(self, time: float) -> bool:
        """Makes an utterance of the words since the last endpoint. Returns whether there were any."""
        words = _since(self._words, self._endpoint) + _since(self._spelt(self._best()), self._endpoint)
        self._endpoint = round(time, 3)
        self._ended += [Transcript.of(words)] * bool(words)
        return bool(words)

    def pop_utterances(self) -> list[Transcript]:
        """Returns the utterances that have ended, and leaves their words out of later results."""
        ended, self._ended = self._ended, []
        if ended:
            self._close(bisect.bisect_left(self._open.frames, self._endpoint, key=self._timeline.at))
            self._words, self._forgotten, self._cached = _since(self._words, self._endpoint), self._endpoint, None
        return ended

    def settled(self) -> Transcript:
        """Returns the words of the final labels."""
        return Transcript.of(self._with(self._open)) if self._tentative else self.result()

    def result(self) -> Transcript:
        """Returns the best transcript, if the audio were to end here."""
        if self._cached is None:
            nbest: list[Alternative] = []
            if self._nbest:
                ranked = [self._open.then(each) for each in self._tentative] or [self._open]
                texts = [Alternative(join_words(self._with(each)), each.score) for each in ranked]
                nbest = best_continuations([Alternative("", 0.0)], texts, self._nbest)
            self._cached = Transcript.of(self._with(self._best()), nbest)
        return self._cached

    def _best(self) -> Hypothesis:
        return self._open.then(self._tentative[0]) if self._tentative else self._open

    def _with(self, labels: Hypothesis) -> list[Word]:
        return self._words + self._spelt(labels)

    def _spelt(self, labels: Hypothesis) -> list[Word]:
        return _since(assemble_words(self._tokenizer, labels, self._timeline, self._continues), self._forgotten)

    def _close(self, count: int) -> None:
        """Makes complete words of the first `count` open labels."""
        if count:
            self._words += self._spelt(self._open.part(slice(count)))
            self._open, self._continues = self._open.part(slice(count, None))._replace(score=self._open.score), True


def _since(words: list[Word], time: float) -> list[Word]:
    return words[bisect.bisect_left(words, time, key=lambda word: word.start) :]
