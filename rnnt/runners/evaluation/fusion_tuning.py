"""Builds an n-gram from a run's training text, and tunes its shallow fusion on held-out speech."""

import dataclasses
import gzip
import itertools
import logging
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rnnt.data.corpus import Corpus
from rnnt.decoding import BeamSearch
from rnnt.decoding.fusion.arpa import arpa_lines
from rnnt.decoding.fusion.kneser_ney import estimate
from rnnt.decoding.fusion.ngram import NgramScorer
from rnnt.models import Transducer
from rnnt.recipe import ModelRecipe
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.evaluation.evaluator import Evaluator
from rnnt.runs.outcome import Fusion
from rnnt.scoring.error_rates import Scored, summarize
from rnnt.structs import BLANK
from rnnt.system import files

_log = logging.getLogger(__name__)

BEAM = 8
TRIALS = 6
"""How many settings are tried."""

_MAX_TOKENS = 500_000  # The counts are held in memory.
_START = 0.4, 0.5
_STEPS = (0.2, 0.5), (-0.2, -0.5), (0.0, 0.5), (0.0, -0.5), (0.2, 0.0), (-0.2, 0.0)


def write_ngram(path: str, corpus: Corpus, recipe: ModelRecipe, order: int) -> None:
    """Writes a gzipped ARPA file over the model's tokens. Of a large corpus it takes a random sample."""
    pieces = recipe.tokenizer.pieces
    sentences = []
    count = 0
    for row in np.random.default_rng(0).permutation(len(corpus)).tolist():
        sentences.append([pieces[token] for token in recipe.encode(corpus[row].text)])
        count += len(sentences[-1])
        if count >= _MAX_TOKENS:
            break
    sections = estimate(filter(None, sentences), order, pieces[1:])
    files.write(path, gzip.compress("".join(arpa_lines(sections)).encode(), 6, mtime=0))


class FusionTuner:
    """Scores corpora by a beam search whose n-gram weight and token bonus change without another trace.

    Args:
        path: Of the n-gram.
        recipe: The model's. Its search gives `max_symbols`.
        model: With the weights to tune for.
        hosts: Share the decoding. Each must make the same calls.
        skip_bad: As for `Evaluator`.
    """

    def __init__(self, path: str, recipe: ModelRecipe, model: Transducer, hosts: Hosts, skip_bad: bool) -> None:
        with hosts.strategy.scope():
            self._scorer = _AdjustableScorer(path, recipe.tokenizer.pieces)
        max_symbols = getattr(recipe.search, "max_symbols", BeamSearch.max_symbols)
        search = BeamSearch(BEAM, max_symbols=max_symbols, scorers=[self._scorer])
        self._evaluator = Evaluator(dataclasses.replace(recipe, search=search), model, hosts, skip_bad)

    def score(self, corpus: Corpus, fusion: Fusion) -> list[Scored]:
        self._scorer.weight.assign(fusion.lm_weight)
        self._scorer.token_bonus.assign(fusion.token_bonus)
        return self._evaluator.score(corpus)

    def tune(self, corpus: Corpus) -> Fusion:
        """Returns the best settings that it finds for `corpus`, by the sum of CER and WER."""
        numbers = itertools.count(1)

        def errors(fusion: Fusion) -> float:
            scores = summarize(self.score(corpus, fusion))
            _log.info(
                "Tuning the n-gram, %d of %d: weight %g and token bonus %g give CER %.2f%%, WER %.2f%%.",
                next(numbers), TRIALS, fusion.lm_weight, fusion.token_bonus, 100 * scores["cer"], 100 * scores["wer"],
            )  # fmt: skip
            return scores["cer"] + scores["wer"]

        return descend(errors)


def descend(errors: Callable[[Fusion], float]) -> Fusion:
    """Pattern search: each trial is an untried neighbour of the best so far.

    A heavier n-gram deletes more tokens and needs a larger bonus, so the first steps change both together.
    """
    best = Fusion(BEAM, *_START)
    tried = {best: errors(best)}
    for _ in range(TRIALS - 1):
        neighbours = [Fusion(BEAM, round(best.lm_weight + dw, 1), best.token_bonus + db) for dw, db in _STEPS]
        untried = [each for each in neighbours if each not in tried and each.lm_weight >= 0]
        if not untried:
            break
        tried[untried[0]] = errors(untried[0])
        best = min(tried, key=tried.__getitem__)
    return best


class _AdjustableScorer(NgramScorer):
    def __init__(self, path: str, pieces: list[str]) -> None:
        super().__init__(path, pieces)
        self.weight = tf.Variable(0.0, trainable=False)
        self.token_bonus = tf.Variable(0.0, trainable=False)
        self._is_label = (np.arange(len(pieces)) != BLANK).astype(np.float32)

    def expand(self, states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scores, after = super().expand(states)
        return self.weight * scores + self.token_bonus * self._is_label, after
