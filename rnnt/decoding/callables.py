"""Searches that are given as one call on whole utterances, behind the `Search` interface."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.greedy import GreedySearch
from rnnt.decoding.search import Hypotheses, Search, SearchLike, SearchResults
from rnnt.errors import UserError
from rnnt.models.transducer import Transducer
from rnnt.structs import Padded, State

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
