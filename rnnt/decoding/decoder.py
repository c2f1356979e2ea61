"""From audio to hypotheses: the one graph that evaluation, `Recognizer`, streams and exports trace."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnnt.decoding.callables import as_search
from rnnt.decoding.greedy import GreedySearch
from rnnt.decoding.search import SearchLike, SearchResults, search_offline
from rnnt.errors import UserError
from rnnt.models.transducer import Transducer
from rnnt.structs import Context, Padded, State


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model with a search. Its methods are TensorFlow ops, for the caller to compile.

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

    def decode(self, audio: Padded) -> tuple[Padded, SearchResults]:
        """Recognises whole utterances of [B, S] samples. Returns their [B, T, D] encoder frames and hypotheses."""
        encoded = self.encode(audio)
        results = search_offline(as_search(self.search, self.nbest), self.model, encoded)
        if not self.nbest and results.scores.shape[1] != 1:
            results = SearchResults(*(part[:, :1] for part in results))
        return encoded, results

    def initial_stream_state(self) -> State:
        """Returns the state of one stream before any audio. Its shapes never change.

        Raises:
            UserError: If the model or the search cannot stream.
        """
        return self.model.initial_state(1), self._streaming_search().initial_state(self.model, 1)

    def decode_chunk(self, audio: Padded, state: State) -> tuple[Padded, SearchResults, State]:
        """Recognises the next window of a stream, as `Transducer.encode_chunk` takes it.

        Returns:
            The window's [1, chunk, D] encoder frames; its labels, whose frames count from its start; and the new state.
        """
        search = self._streaming_search()
        encoded, encoder_state = self.model.encode_chunk(audio, state[0])
        results, search_state = search.flush(search.advance(self.model, encoded, state[1]))
        return encoded, results, (encoder_state, search_state)

    def _streaming_search(self) -> GreedySearch:
        if not isinstance(self.search, GreedySearch):
            raise UserError(
                "A stream searches greedily. Leave out --beam, --nbest, --lm and --hotwords, "
                "or pass --beam=1 if the run's config names another search."
            )
        return self.search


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
