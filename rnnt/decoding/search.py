"""Any search, as evaluation and inference call it."""

from collections.abc import Callable

import tensorflow as tf

from rnnt.decoding.beam import BeamSearch
from rnnt.decoding.greedy import Hypotheses
from rnnt.models.transducer import Transducer
from rnnt.structs import Padded

Search = Callable[[Transducer, Padded], Hypotheses]


def rank(search: Search, model: Transducer, encoded: Padded, nbest: bool) -> tuple[Hypotheses, tf.Tensor]:
    """As `BeamSearch.ranked`. Without `nbest`, or for another search, N is 1 and the scores are 0."""
    if nbest and isinstance(search, BeamSearch):
        return search.ranked(model, encoded)
    best = Hypotheses(*(part[:, None] for part in search(model, encoded)))
    return best, tf.zeros_like(best.lengths, tf.float32)
