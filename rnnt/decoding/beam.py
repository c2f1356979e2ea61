"""Batched beam search in the graph, synchronous in the alignment's length (Saon et al. 2020)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import gin
import tensorflow as tf

from rnnt.decoding.greedy import Hypotheses
from rnnt.decoding.trellis import Step, Trellis
from rnnt.errors import UserError
from rnnt.models.base import Joiner
from rnnt.models.transducer import Transducer
from rnnt.ops.nests import choose_rows, shaped_like
from rnnt.structs import BLANK, Context, Padded, State

# A polynomial hash stands for a token sequence. The modulus is a prime, small enough that int64 never overflows.
_HASH_BASE, _HASH_MODULUS = 1_000_003, 2**42 - 11


class Scorer(Protocol):
    """A score on token sequences that beam search adds to the model's: an automaton with numbered states."""

    start: int

    def expand(self, states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """From [N] states to the [N, V] score of each next token, and the [N, V] state after it.

        The blank's column holds the score for ending the text here.
        """


class _Text(NamedTuple):
    """What follows from a hypothesis's tokens alone, for B * K hypotheses."""

    hash: tf.Tensor
    prefix_hash: tf.Tensor
    """Of all tokens but the last."""
    last: tf.Tensor
    history: tf.Tensor
    """[B * K, J] the predictor's projected output"""
    predictor: State
    scorers: tuple[tf.Tensor, ...]


class _Beam(NamedTuple):
    """K hypotheses for each utterance, in slots. One that has passed the last frame is finished, and keeps its slot."""

    score: tf.Tensor
    """[B, K], -inf in an empty slot"""
    frame: tf.Tensor
    """[B, K]"""
    on_frame: tf.Tensor
    """[B, K] labels emitted on that frame"""
    text: _Text

    def running(self, frames: Padded) -> tf.Tensor:
        return (self.score > -math.inf) & (self.frame < frames.lengths[:, None])


@gin.register
@dataclasses.dataclass
class BeamSearch:
    """Keeps the `beam` best hypotheses of each utterance, and sums the alignments of equal ones.

    In each step every hypothesis takes one arc of the lattice, a blank or a label. So the whole batch needs one call
    of the joiner and one of the predictor a step, and hypotheses with equal tokens always meet on the same frame.

    Attributes:
        beam: Hypotheses kept. With 1 the search is greedy.
        nbest: Hypotheses that `ranked` returns; by default `beam`.
        max_symbols: The most labels on one frame, so that search ends even if the blank is never likely.
        token_bonus: Added to the score for each label. It offsets a language model's liking for short texts.
        scorers: Such as a language model and hotwords.
    """

    beam: int = 4
    nbest: int | None = None
    max_symbols: int = 10
    token_bonus: float = 0.0
    scorers: Sequence[Scorer] = ()

    def __post_init__(self) -> None:
        for name, value in {"beam": self.beam, "nbest": self._places, "max_symbols": self.max_symbols}.items():
            if not isinstance(value, int) or value < 1:
                raise UserError(f"BeamSearch.{name} is {value!r}; it must be a whole number of at least 1.")
        if self._places > self.beam:
            raise UserError(f"A beam of {self.beam} cannot give the {self.nbest} best. Pass --beam={self.nbest}.")

    @property
    def _places(self) -> int:
        return self.beam if self.nbest is None else self.nbest

    def __call__(self, model: Transducer, encoded: Padded) -> Hypotheses:
        """The best hypothesis of each utterance."""
        return Hypotheses(*(part[:, 0] for part in self.ranked(model, encoded)[0]))

    def ranked(self, model: Transducer, encoded: Padded) -> tuple[Hypotheses, tf.Tensor]:
        """The N best hypotheses, with [B, N, ...] fields, and their [B, N] scores, which are -inf in an empty place.

        A score is the log-probability of the alignments that the beam held, plus the bonus and the scorers' scores.
        """
        check_joiner(model.joiner)
        frames = Padded(model.joiner.project_encoder(encoded.zeroed()), encoded.lengths)
        most_labels = tf.shape(frames.values)[1] * self.max_symbols
        most_steps = tf.shape(frames.values)[1] + most_labels

        def body(beam: _Beam, trellis: Trellis) -> tuple[_Beam, Trellis]:
            new, step = self._step(model, frames, beam)
            return shaped_like(new, beam), trellis.append(step)

        first = self._first(model, frames)
        _, trellis = tf.while_loop(
            lambda beam, _: tf.reduce_any(beam.running(frames)),
            body,
            (first, Trellis.begin(tf.where(first.running(frames), -math.inf, first.score), most_steps)),
            maximum_iterations=most_steps,
        )
        return trellis.best(self._places, most_labels)

    def _first(self, model: Transducer, frames: Padded) -> _Beam:
        """The empty text in each utterance's first slot."""
        zeros = tf.zeros_like(frames.lengths)[:, None] + tf.zeros([self.beam], tf.int32)
        rows = tf.reshape(zeros, [-1])
        history, state = _predict(model, rows + BLANK, model.predictor.initial_state(tf.size(rows)))
        hashes, starts = tf.cast(rows, tf.int64), tuple(rows + scorer.start for scorer in self.scorers)
        score = tf.cast(zeros, tf.float32) + tf.one_hot(0, self.beam, 0.0, -math.inf)
        for scorer in self.scorers:
            ending = scorer.expand(tf.constant([scorer.start]))[0][0, BLANK]
            score += tf.where(frames.lengths[:, None] > 0, 0.0, ending)
        return _Beam(score, zeros, zeros, _Text(hashes + 1, hashes - 1, rows + BLANK, history, state, starts))

    def _step(self, model: Transducer, frames: Padded, beam: _Beam) -> tuple[_Beam, Step]:
        running = beam.running(frames)
        log_probs = _log_probs(model.joiner, frames, beam)
        expanded = [scorer.expand(state) for scorer, state in zip(self.scorers, beam.text.scorers, strict=True)]
        fused = sum((tf.reshape(scores, tf.shape(log_probs)) for scores, _ in expanded), log_probs)

        ending = tf.equal(beam.frame + 1, frames.lengths[:, None])
        blanks = beam.score + tf.where(running, tf.where(ending, fused[..., BLANK], log_probs[..., BLANK]), 0.0)
        emitting = tf.where(running & (beam.on_frame < self.max_symbols), beam.score + self.token_bonus, -math.inf)
        labels = fused + emitting[..., None] + tf.one_hot(BLANK, model.joiner.vocabulary, -math.inf, 0.0)
        score, arc = _best_arcs(blanks, labels, beam.text, running)

        parent, token = arc // model.joiner.vocabulary, arc % model.joiner.vocabulary
        frame, on_frame, ran = (_pick(x, parent) for x in (beam.frame, beam.on_frame, running))
        emits = tf.not_equal(token, BLANK)
        text = _extend(model, beam.text, parent, token, tuple(_pick(states, arc) for _, states in expanded))
        new = _Beam(score, frame + tf.cast(~emits, tf.int32), tf.where(emits, on_frame + 1, 0), text)
        return new, Step(parent, token, _pick(log_probs, arc), tf.where(ran & ~new.running(frames), score, -math.inf))


def check_joiner(joiner: Joiner) -> None:
    """Refuses a model whose arcs skip frames, since its equal hypotheses would not meet."""
    if joiner.durations:
        raise UserError(
            "Beam search does not support a TDT model, whose tokens skip frames. "
            "Search it greedily: leave out --beam, --nbest, --lm and --hotwords, and use @GreedySearch()."
        )


def _log_probs(joiner: Joiner, frames: Padded, beam: _Beam) -> tf.Tensor:
    """[B, K, V] what may follow each hypothesis."""
    here = tf.gather(frames.values, tf.minimum(beam.frame, tf.shape(frames.values)[1] - 1), batch_dims=1)
    return joiner.log_probs(joiner(here, tf.reshape(beam.text.history, tf.shape(here))))


def _best_arcs(blanks: tf.Tensor, labels: tf.Tensor, text: _Text, running: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The [B, K] best scores after one more arc, and those arcs, numbered slot * V + token.

    Two arcs lead to the same text only if one is a hypothesis's blank, and the other its last label, taken from a
    hypothesis that lacks just that label. They are summed before pruning, and the likelier one stands for both.

    Args:
        blanks: [B, K] the score of each slot after a blank.
        labels: [B, K, V] its score after each label.
    """
    size, vocabulary = blanks.shape[1], labels.shape[2]
    whole, prefix, last = (tf.reshape(x, [-1, size]) for x in (text.hash, text.prefix_hash, text.last))
    follows = tf.equal(prefix[:, :, None], whole[:, None]) & running[:, :, None] & running[:, None]
    has_twin = tf.reduce_any(follows, 2)
    twin = tf.argmax(tf.cast(follows, tf.int32), 2, tf.int32) * vocabulary + last
    twin_score = tf.where(has_twin, _pick(labels, twin), -math.inf)
    merged = tf.reduce_logsumexp(tf.stack([blanks, twin_score]), 0)
    merged_arc = tf.where(twin_score > blanks, twin, tf.range(size) * vocabulary + BLANK)

    label_score, label_arc = tf.math.top_k(tf.reshape(labels, [-1, size * vocabulary]), size)
    counted = tf.reduce_any(tf.equal(label_arc[:, :, None], twin[:, None]) & has_twin[:, None], 2)
    score, choice = tf.math.top_k(tf.concat([merged, tf.where(counted, -math.inf, label_score)], 1), size)
    return score, _pick(tf.concat([merged_arc, label_arc], 1), choice)


def _extend(
    model: Transducer, text: _Text, parent: tf.Tensor, token: tf.Tensor, scorers: tuple[tf.Tensor, ...]
) -> _Text:
    """The texts of the [B, K] `parent` slots, each with its `token` added unless that is the blank."""
    rows, token = _flat(parent + tf.range(tf.shape(parent)[0])[:, None] * parent.shape[1]), _flat(token)
    old = tf.nest.map_structure(lambda x: tf.gather(x, rows), text)
    longer = (old.hash * _HASH_BASE + tf.cast(token, tf.int64)) % _HASH_MODULUS
    new = _Text(longer, old.hash, token, *_predict(model, token, old.predictor), tuple(map(_flat, scorers)))
    return choose_rows(tf.not_equal(token, BLANK), new, old)


def _predict(model: Transducer, tokens: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
    predicted, state = model.predictor(tokens[:, None], state, Context())
    return model.joiner.project_predictor(predicted[:, 0]), state


def _pick(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """For each utterance, the values at its [B, K] `indices`, counted through all that it has."""
    return tf.gather(tf.reshape(values, [tf.shape(indices)[0], -1]), indices, batch_dims=1)


def _flat(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1])
