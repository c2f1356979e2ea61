"""Search: from encoder frames to tokens."""

from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.fusion.hotwords import HotwordScorer
from rnnt.decoding.fusion.ngram import NgramScorer
from rnnt.decoding.greedy import GreedySearch
from rnnt.decoding.options import SearchOptions
from rnnt.decoding.scorer import Scorer
from rnnt.decoding.search import Hypotheses, Search, SearchResults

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
