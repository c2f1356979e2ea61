"""Search: from encoder frames to tokens."""

from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.greedy import GreedySearch
from rnnt.decoding.hotwords import HotwordScorer
from rnnt.decoding.ngram import NgramScorer
from rnnt.decoding.options import SearchOptions
from rnnt.decoding.search import Hypotheses, Scorer, Search, SearchResults

__all__ = [
    "BeamSearch",
    "GreedySearch",
    "HotwordScorer",
    "Hypotheses",
    "NgramScorer",
    "Scorer",
    "Search",
    "SearchOptions",
    "SearchResults",
]
