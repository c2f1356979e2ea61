"""Search: from encoder frames to tokens."""

from rnnt.decoding.beam import BeamSearch, Scorer
from rnnt.decoding.fusion.hotwords import HotwordScorer
from rnnt.decoding.fusion.ngram import NgramScorer
from rnnt.decoding.greedy import GreedySearch, Hypotheses
from rnnt.decoding.options import SearchOptions

__all__ = ["BeamSearch", "GreedySearch", "HotwordScorer", "Hypotheses", "NgramScorer", "Scorer", "SearchOptions"]
