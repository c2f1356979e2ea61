"""From the search flags to a search."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable

from rnnt.data.tokenizers import Tokenizer
from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.greedy import GreedySearch
from rnnt.decoding.hotwords import Hotwords, HotwordScorer, HotwordTables
from rnnt.decoding.ngram import NgramScorer
from rnnt.decoding.search import Search
from rnnt.errors import UserError

_LM_WEIGHT = 0.3
_HOTWORD_WEIGHT = 2.0
_TDT_HOTWORD_BEAM = 12  # One text takes a slot for each frame that it has reached, and crowds rare words out.


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """How to search, where that differs from the run's config. Each field is the flag of its name.

    Attributes:
        beam: Hypotheses kept; 1 is greedy search, also with `lm` and `hotwords`. By default 4 with those or `nbest`,
            and 12 for hotwords on a TDT model.
        nbest: Hypotheses returned.
        lm: An ARPA file over the run's tokens.
        lm_weight: Of its log-probabilities; 0.3 by default.
        hotwords: A file of phrases, or a list of them. One that ends as "Paris :3" has its own weight.
        hotword_weight: The bonus for each token of the other phrases; 2 by default.
        chunk_ms: A streaming encoder's attention chunk, or else the chunk of a sliding window. It and the next two
            are for the back end, which runs the encoder.
        left_context_ms: The audio that a sliding window holds before its chunk.
        right_context_ms: And after it.
        token_bonus: Added to a beam search's score for each token, against the deletions that `lm` causes.

    Raises:
        UserError: If a value is out of range, or `hotword_weight` is given without `hotwords`.
    """

    beam: int | None = None
    nbest: int | None = None
    lm: str | os.PathLike[str] | None = None
    lm_weight: float | None = None
    hotwords: Hotwords | None = None
    hotword_weight: float | None = None
    chunk_ms: float | None = None
    left_context_ms: float | None = None
    right_context_ms: float | None = None
    token_bonus: float | None = None

    def __post_init__(self) -> None:
        for name, count in {"beam": self.beam, "nbest": self.nbest}.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise UserError(f"--{name} is {count!r}; it must be a whole number of at least 1.")
        if self.hotword_weight is not None and self.hotwords is None:
            raise UserError("--hotword_weight does nothing without --hotwords. Pass both or neither.")
        for name in ("lm_weight", "hotword_weight"):
            weight = getattr(self, name)
            if weight is not None and not 0 <= weight < math.inf:
                raise UserError(f"--{name} is {weight}; it must be a finite number of at least 0.")
        if self.token_bonus is not None and not math.isfinite(self.token_bonus):
            raise UserError(f"--token_bonus is {self.token_bonus}; it must be a finite number.")
        if self.chunk_ms is not None and not 0 < self.chunk_ms < math.inf:
            raise UserError(f"--chunk_ms is {self.chunk_ms}; it must be above 0. Leave it out to see all the audio.")
        for name in ("left_context_ms", "right_context_ms"):
            context = getattr(self, name)
            if context is not None and not 0 <= context < math.inf:
                raise UserError(f"--{name} is {context}; it must be a finite number of at least 0.")

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "SearchOptions":
        """Reads the options from a parsed command line, in which each is an attribute."""
        return cls(**{field.name: getattr(flags, field.name, None) for field in dataclasses.fields(cls)})

    def make_search(self, configured: Search, tokenizer: Tokenizer, has_durations: bool) -> Search:
        """Makes the search that the options describe, with their language model. Hotwords are an input of it.

        Args:
            configured: The config's `ModelRecipe.search`. It is returned as it is unless an option asks for another,
                which then inherits its settings.
            tokenizer: The model's, whose pieces are the language model's words.
            has_durations: Whether the model is a TDT.

        Raises:
            UserError: If the language model is unusable, or `lm_weight` has none to weigh.
        """
        if self.lm_weight is not None and self.lm is None:
            raise UserError("--lm_weight does nothing without --lm. Pass both or neither.")
        search = self._choose(configured, has_durations)
        if self.lm is None:
            return search
        weight = _LM_WEIGHT if self.lm_weight is None else self.lm_weight
        return search.with_scorer(NgramScorer(os.fspath(self.lm), tokenizer.pieces, weight))

    def make_hotwords(self, tokenizer: Tokenizer, normalizer: Callable[[str], str]) -> HotwordTables | None:
        """Returns the hotwords as a search takes them, or None if there are none.

        Args:
            tokenizer: The model's, which spells them.
            normalizer: Brings a phrase to the form of the model's transcripts.

        Raises:
            UserError: If a phrase is unusable, or a file holds none.
        """
        if self.hotwords is None:
            return None
        is_file = isinstance(self.hotwords, str | os.PathLike)
        if not is_file and not list(self.hotwords):  # type: ignore[arg-type]
            return None
        weight = _HOTWORD_WEIGHT if self.hotword_weight is None else self.hotword_weight
        return HotwordScorer(self.hotwords, tokenizer, normalizer, weight).tables

    def asks_for_window(self, can_stream: bool) -> bool:
        """Whether the options describe a sliding window, rather than the attention chunk of a streaming model."""
        has_context = self.left_context_ms is not None or self.right_context_ms is not None
        return has_context or (self.chunk_ms is not None and not can_stream)

    def _choose(self, default: Search, has_durations: bool) -> Search:
        needs_beam = any(option is not None for option in (self.nbest, self.lm, self.hotwords, self.token_bonus))
        if self.beam is None and not needs_beam:
            return default
        max_symbols = getattr(default, "max_symbols", BeamSearch.max_symbols)
        scorers = default.scorers if isinstance(default, GreedySearch | BeamSearch) else ()
        base = default if isinstance(default, BeamSearch) else BeamSearch(max_symbols=max_symbols, scorers=scorers)
        token_bonus = base.token_bonus if self.token_bonus is None else self.token_bonus
        if self.beam == 1 and not (self.nbest or token_bonus):
            if type(default) is GreedySearch or (isinstance(default, GreedySearch) and not needs_beam):
                return default
            return GreedySearch(max_symbols, scorers=scorers)
        usual = base.beam
        if has_durations and self.hotwords is not None and base is not default:
            usual = _TDT_HOTWORD_BEAM
        beam = self.beam or max(usual, self.nbest or 1)
        return dataclasses.replace(base, beam=beam, nbest=self.nbest, token_bonus=token_bonus)
