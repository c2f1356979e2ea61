"""From audio to hypotheses: the one graph that evaluation, `Recognizer`, streams and exports trace."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard, cast

import numpy as np
import tensorflow as tf

from rnnt.data.tokenizers import Tokenizer
from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.greedy import GreedySearch
from rnnt.decoding.hotwords import Hotwords, HotwordScorer, HotwordTables
from rnnt.decoding.options import SearchOptions
from rnnt.decoding.search import Hypotheses, Search, SearchLike, SearchResults, search_offline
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


_OWN_CALLS = (Search.__call__, GreedySearch.__call__, BeamSearch.__call__)


@dataclasses.dataclass
class _WholeUtterances(Search):
    """Its state is the function's result, so it advances only once."""

    function: Callable[[Transducer, Padded], SearchResults]

    def initial_state(self, model: Transducer, batch_size: tf.Tensor | int) -> State:
        return ()

    def advance(self, model: Transducer, encoded: Padded, state: State) -> State:
        if state:
            raise UserError("A search that is one call takes whole utterances. Subclass Search to take chunks.")
        return self.function(model, encoded)

    def results(self, state: State) -> SearchResults:
        return state


def as_search(search: SearchLike, nbest: bool) -> Search:
    """Returns a `Search` as it is, and wraps a function, or a subclass that overrides `__call__` or `ranked`.

    Args:
        search: What `ModelRecipe.search` or `EvalRunner` was given.
        nbest: Whether the runners-up are wanted. A beam search then answers through `ranked`, not `__call__`.
    """
    overrides_ranked = isinstance(search, BeamSearch) and type(search).ranked is not BeamSearch.ranked
    if isinstance(search, Search) and type(search).__call__ in _OWN_CALLS and not overrides_ranked:
        return search

    def call(model: Transducer, encoded: Padded) -> SearchResults:
        if nbest and isinstance(search, BeamSearch):
            (tokens, lengths, frames, log_probs), scores = search.ranked(model, encoded)
            return SearchResults(tokens, lengths, frames, log_probs, tf.zeros_like(tokens), scores)
        return SearchResults.of(Hypotheses(*search(model, encoded)))

    return _WholeUtterances(call)


class CallHotwords:
    """Keeps a recognizer's hotwords apart from its search.

    Args:
        search: What `options.build` made.

    Attributes:
        search: The same without the hotwords of `options`, if it can take them as an argument.
        default: Those hotwords, for a call that brings none.
    """

    def __init__(
        self, search: SearchLike, options: SearchOptions, tokenizer: Tokenizer, normalizer: Callable[[str], str]
    ) -> None:
        self._options, self._tokenizer, self._normalizer = options, tokenizer, normalizer
        self.search, self.default = search, HotwordTables.empty(tokenizer.size)
        if takes_hotwords(search) and options.hotwords is not None:
            self.search = dataclasses.replace(search, scorers=search.scorers[:-1])
            self.default = cast(HotwordScorer, search.scorers[-1]).tables

    def tables(self, hotwords: Hotwords | None, weight: float | None) -> HotwordTables:
        """Returns the hotwords for one call. They replace the default ones, and an empty list stands for none.

        Raises:
            UserError: If the phrases or the weight are unusable, or the search is a user's own.
        """
        if hotwords is None and weight is None:
            return self.default
        given: dict[str, Any] = {"hotwords": hotwords, "hotword_weight": weight}
        options = dataclasses.replace(self._options, **{name: x for name, x in given.items() if x is not None})
        if not takes_hotwords(self.search):
            raise UserError(
                "Only GreedySearch and BeamSearch themselves take hotwords for one call. Load the model with "
                "beam=4 and the hotwords, or give your search a HotwordScorer."
            )
        assert options.hotwords is not None
        if not isinstance(options.hotwords, str | os.PathLike) and len(options.hotwords) == 0:
            return HotwordTables.empty(self._tokenizer.size)
        return HotwordScorer(options.hotwords, self._tokenizer, self._normalizer, options._hotword_weight).tables


def takes_hotwords(search: SearchLike) -> TypeGuard[GreedySearch | BeamSearch]:
    """Whether a search can be copied with one more scorer. A subclass may have a loop that knows of none."""
    return type(search) in (GreedySearch, BeamSearch)
