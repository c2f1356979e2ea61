"""From audio to hypotheses: the one graph that evaluation, `Recognizer`, streams and exports trace."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.call_hotwords import takes_hotwords
from rnnt.decoding.callables import as_search
from rnnt.decoding.fusion.hotwords import HotwordTables
from rnnt.decoding.greedy import GreedySearch
from rnnt.decoding.search import SearchLike, SearchResults, search_offline
from rnnt.errors import UserError
from rnnt.models.transducer import Transducer
from rnnt.structs import Context, Padded, State


class ChunkResults(NamedTuple):
    """What a window adds to a stream. Frames count from the window's start, so earlier ones are negative."""

    final: SearchResults
    """One hypothesis: the labels that no later audio can change. Its score is part of every hypothesis's."""
    tentative: tuple[SearchResults, ...] = ()
    """From a beam search alone: the hypotheses that go on from those, if the audio were to end here."""


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model with a search. Its methods are TensorFlow ops, for the caller to compile.

    Those that take `hotwords` hold the search twice, with them and without, and run the second on empty tables.

    Attributes:
        chunk: The encoder's attention chunk for whole utterances, in encoder frames; None is offline.
        nbest: Whether to return every hypothesis that the search ranks, or only the best.
    """

    model: Transducer
    search: SearchLike
    chunk: int | None = None
    nbest: bool = False

    def encode(self, audio: Padded) -> Padded:
        """[B, S] samples to [B, T, D] encoder frames."""
        encoded = self.model.encode(audio, Context(chunk=self.chunk))
        return encoded._replace(values=self.model.encoder.cast(encoded.values))

    def decode(self, audio: Padded, hotwords: HotwordTables | None = None) -> tuple[Padded, SearchResults]:
        """Recognises whole utterances of [B, S] samples. Returns their [B, T, D] encoder frames and hypotheses."""
        encoded = self.encode(audio)
        return encoded, self.search_whole(encoded, hotwords)

    def search_whole(self, encoded: Padded, hotwords: HotwordTables | None = None) -> SearchResults:
        """Searches the [B, T, D] encoder frames of whole utterances."""
        searches = self._searches(hotwords)
        return _either(
            hotwords,
            len(searches),
            lambda which: self._wanted(search_offline(as_search(searches[which], self.nbest), self.model, encoded)),
        )

    def initial_stream_state(self) -> State:
        """Returns the state of one stream before any audio: the encoder's, and then the search's.

        Raises:
            UserError: If the model or the search cannot stream.
        """
        return self.model.initial_state(1), self.initial_search_state()

    def initial_search_state(self, hotwords: HotwordTables | None = None) -> State:
        """Returns the first state for `search_chunk`. Only its axes of size 0 ever change their size."""
        return tuple(_streaming(search).initial_state(self.model, 1) for search in self._searches(hotwords))

    def decode_chunk(self, audio: Padded, state: State) -> tuple[Padded, ChunkResults, State]:
        """Recognises the next window of a stream, as `Transducer.encode_chunk` takes it.

        Returns:
            The window's [1, chunk, D] encoder frames, its labels, and the new state.
        """
        encoded, encoder_state = self.model.encode_chunk(audio, state[0])
        results, search_state = self.search_chunk(encoded, state[1])
        return encoded, results, (encoder_state, search_state)

    def search_chunk(
        self, encoded: Padded, states: State, hotwords: HotwordTables | None = None
    ) -> tuple[ChunkResults, State]:
        """Searches the [B, chunk, D] encoder frames of each stream's next window. Their hotwords must not change."""
        searches = self._searches(hotwords)

        def run(which: int) -> tuple[ChunkResults, State]:
            search, state = _streaming(searches[which]), states[which]
            if isinstance(search, GreedySearch):
                final, state = search.flush(search.advance(self.model, encoded, state))
                results = ChunkResults(final)
            else:
                final, state = search.flush(state)
                state = search.advance(self.model, encoded, state)
                results = ChunkResults(final, (self._wanted(search.results(state)),))
            return results, (*states[:which], state, *states[which + 1 :])

        return _either(hotwords, len(searches), run)

    def _searches(self, hotwords: HotwordTables | None) -> list[SearchLike]:
        if hotwords is None or not takes_hotwords(self.search):
            return [self.search]
        return [self.search, dataclasses.replace(self.search, scorers=(*self.search.scorers, hotwords))]

    def _wanted(self, results: SearchResults) -> SearchResults:
        if self.nbest or results.scores.shape[1] == 1:
            return results
        return SearchResults(*(part[:, :1] for part in results))


def _either(hotwords: HotwordTables | None, count: int, run: Callable[[int], State]) -> State:
    """Runs the second of `count` searches if there is one and the tables are not empty, and else the first."""
    if hotwords is None or count == 1:
        return run(0)
    return tf.cond(tf.size(hotwords.advance) > 0, lambda: run(1), lambda: run(0))


def _streaming(search: SearchLike) -> GreedySearch | BeamSearch:
    if isinstance(search, GreedySearch) or (isinstance(search, BeamSearch) and as_search(search, False) is search):
        return search
    raise UserError("A stream needs greedy search or beam search, and the run's config names another. Pass --beam=1.")


class Hypothesis(NamedTuple):
    """One hypothesis of `SearchResults`, as Python lists without padding."""

    tokens: list[int]
    frames: list[int]
    log_probs: list[float]
    durations: list[int]
    score: float = 0.0

    def part(self, labels: slice) -> "Hypothesis":
        """Returns some of the labels."""
        return Hypothesis(self.tokens[labels], self.frames[labels], self.log_probs[labels], self.durations[labels])

    def then(self, later: "Hypothesis") -> "Hypothesis":
        """Returns these labels followed by those of `later`, with the sum of the scores."""
        return Hypothesis._make(ours + theirs for ours, theirs in zip(self, later, strict=True))  # type: ignore[operator]


def unbatch(results: SearchResults) -> list[list[Hypothesis]]:
    """Copies results to the host. Returns each utterance's hypotheses, best first; there is always at least one."""
    tokens, lengths, frames, log_probs, durations, scores = map(np.asarray, results)

    def hypothesis(row: int, rank: int) -> Hypothesis:
        labels = row, rank, slice(lengths[row, rank])
        lists = (part[labels].tolist() for part in (tokens, frames, log_probs, durations))
        return Hypothesis._make([*lists, float(scores[row, rank])])

    def ranks(row_scores: Sequence[float]) -> list[int]:
        return [rank for rank, score in enumerate(row_scores) if rank == 0 or score > -math.inf]

    return [[hypothesis(row, rank) for rank in ranks(row_scores)] for row, row_scores in enumerate(scores)]
