"""Hotwords that change from call to call. They reach the traced search as an argument, so it is traced only once."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, TypeGuard, cast

from rnnt.data.tokenizers import Tokenizer
from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.fusion.hotword_lists import Hotwords
from rnnt.decoding.fusion.hotwords import HotwordScorer, HotwordTables
from rnnt.decoding.greedy import GreedySearch
from rnnt.decoding.options import SearchOptions
from rnnt.decoding.search import SearchLike
from rnnt.errors import UserError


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
