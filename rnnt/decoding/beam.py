"""Batched beam search in the graph, synchronous in the alignment's length (Saon et al. 2020)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import gin
import tensorflow as tf

from rnnt.decoding.search import (
    Hypotheses,
    Search,
    SearchResults,
    concatenate_labels,
    concatenate_valid,
    search_offline,
)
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
        """Scores every token that could come next.

        Args:
            states: [N] int32, one for each hypothesis. An empty text has the state `start`.

        Returns:
            The [N, V] float32 score of each next token, and the [N, V] int32 state after it. The blank's column holds
            the score for ending the text here.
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

    def nears_end(self, frames: Padded) -> tf.Tensor:
        """[B] whether a hypothesis has reached the last frame, so that the next step depends on what follows it."""
        return tf.reduce_any((self.score > -math.inf) & (self.frame + 1 >= frames.lengths[:, None]), axis=1)


class _Checkpoint(NamedTuple):
    """Each utterance's last beam that later frames cannot change, and the [B] steps that led to it."""

    beam: _Beam
    steps: tf.Tensor


class _BeamState(NamedTuple):
    """Where a search goes on when more frames come, and what it has found if none do."""

    beam: _Beam
    labels: SearchResults
    """[B, K, U] of the hypothesis in each slot"""
    frames: Padded
    """[B, T, J] the projected frames that `beam.frame` points into"""
    offset: tf.Tensor
    """[B] the frames before those"""
    results: SearchResults


@gin.register
@dataclasses.dataclass
class BeamSearch(Search):
    """Keeps the `beam` best hypotheses of each utterance, and sums the alignments of equal ones.

    In each step every hypothesis takes one arc of the lattice, a blank or a label. So the whole batch needs one call
    of the joiner and one of the predictor a step, and hypotheses with equal tokens always meet on the same frame.
    When the frames come in chunks, each `advance` goes back to the last step before a hypothesis reached the end of
    the chunk before, so the results are those of the whole utterance. TDT models are refused.

    Attributes:
        beam: Hypotheses kept. With 1 the search is greedy.
        nbest: Hypotheses that `results` and `ranked` return; by default `beam`.
        max_symbols: The most labels on one frame, so that search ends even if the blank is never likely.
        token_bonus: Added to the score for each label. It offsets a language model's liking for short texts.
        scorers: Such as a language model and hotwords.

    Raises:
        UserError: If a count is not a whole number of at least 1, or `nbest` exceeds `beam`.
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
        """Returns the best hypothesis of each of the whole utterances in the [B, T, D] frames `encoded`."""
        return Hypotheses(*(part[:, 0] for part in self.ranked(model, encoded)[0]))

    def ranked(self, model: Transducer, encoded: Padded) -> tuple[Hypotheses, tf.Tensor]:
        """Searches whole utterances.

        Args:
            model: Its predictor and joiner score the hypotheses.
            encoded: [B, T, D] encoder frames.

        Returns:
            The N best hypotheses, with [B, N, ...] fields, and their [B, N] scores, as `results` gives them.

        Raises:
            UserError: If the model is a TDT.
        """
        results = search_offline(self, model, encoded)
        return Hypotheses(*results[:4]), results.scores

    def initial_state(self, model: Transducer, batch_size: tf.Tensor | int) -> State:
        """Returns a beam for each of `batch_size` utterances, with the empty text in its first slot.

        Raises:
            UserError: If the model is a TDT.
        """
        check_joiner(model.joiner)
        lengths, zeros = tf.zeros([batch_size], tf.int32), tf.zeros([batch_size, self.beam], tf.int32)
        rows = _flat(zeros)
        history, state = _predict(model, rows + BLANK, model.predictor.initial_state(tf.size(rows)))
        hashes, starts = tf.cast(rows, tf.int64), tuple(rows + scorer.start for scorer in self.scorers)
        score = tf.cast(zeros, tf.float32) + tf.one_hot(0, self.beam, 0.0, -math.inf)
        beam = _Beam(score, zeros, zeros, _Text(hashes + 1, hashes - 1, rows + BLANK, history, state, starts))
        none = tf.zeros([batch_size, self.beam, 0], tf.int32)
        labels = SearchResults(none, zeros, none, tf.cast(none, tf.float32), none, score)
        frames = Padded(tf.zeros([batch_size, 0, history.shape[1]], history.dtype), lengths)
        return _BeamState(beam, labels, frames, lengths, SearchResults(*(part[:, : self._places] for part in labels)))

    def advance(self, model: Transducer, encoded: Padded, state: State) -> State:
        """Searches the next [B, T, D] frames, and returns the state after them."""
        state = _with_frames(state, Padded(model.joiner.project_encoder(encoded.zeroed()), encoded.lengths))
        checkpoint, trellis = self._search(model, state.frames, state.beam)
        scores, ends, slots = trellis.best(self._places)
        results = self._read(trellis, state, scores, ends, slots)
        every_slot = tf.zeros_like(state.beam.frame) + tf.range(self.beam)
        ends = tf.zeros_like(every_slot) + checkpoint.steps[:, None]
        labels = self._read(trellis, state, checkpoint.beam.score, ends, every_slot)
        return state._replace(beam=checkpoint.beam, labels=labels, results=results)

    def results(self, state: State) -> SearchResults:
        """Returns the `nbest` best hypotheses in a state from `advance`.

        A score is the log-probability of the alignments that the beam held, plus the bonus and the scorers' scores.
        """
        return state.results

    def _search(self, model: Transducer, frames: Padded, start: _Beam) -> tuple[_Checkpoint, Trellis]:
        """Steps until every hypothesis has passed the last frame."""
        most_steps = tf.shape(frames.values)[1] * (1 + self.max_symbols)

        def body(beam: _Beam, checkpoint: _Checkpoint, trellis: Trellis) -> tuple:
            new, step = self._step(model, frames, beam)
            lasting = ~checkpoint.beam.nears_end(frames)
            later = _Checkpoint(
                _choose_beams(lasting, new, checkpoint.beam), checkpoint.steps + tf.cast(lasting, tf.int32)
            )
            return *shaped_like((new, later), (beam, checkpoint)), trellis.append(step)

        without_frames = start.score  # The final scores of an utterance that has none.
        for scorer in self.scorers:
            without_frames += scorer.expand(tf.constant([scorer.start]))[0][0, BLANK]
        trellis = Trellis.begin(tf.where(frames.lengths[:, None] > 0, -math.inf, without_frames), most_steps)
        _, checkpoint, trellis = tf.while_loop(
            lambda beam, *_: tf.reduce_any(beam.running(frames)),
            body,
            (start, _Checkpoint(start, tf.zeros_like(frames.lengths)), trellis),
            maximum_iterations=most_steps,
        )
        return checkpoint, trellis

    def _read(
        self, trellis: Trellis, start: _BeamState, scores: tf.Tensor, ends: tf.Tensor, slots: tf.Tensor
    ) -> SearchResults:
        """The whole hypotheses that lay in the [B, N] `slots` at the steps `ends` of a search from `start`."""
        filled = scores > -math.inf
        most_labels = tf.shape(start.frames.values)[1] * self.max_symbols
        (tokens, lengths, frames, log_probs), origins = trellis.labels(tf.where(filled, ends, 0), slots, most_labels)
        first_frames = tf.gather(start.beam.frame, origins, batch_dims=1) + start.offset[:, None]
        frames = tf.where(tf.not_equal(tokens, BLANK), frames + first_frames[..., None], 0)
        new = SearchResults(tokens, lengths, frames, log_probs, tf.zeros_like(tokens), scores)
        if start.labels.tokens.shape[2] == 0:
            return new
        earlier = SearchResults(*(tf.gather(part, origins, batch_dims=1) for part in start.labels))
        return concatenate_labels(earlier._replace(lengths=tf.where(filled, earlier.lengths, 0)), new)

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


def _with_frames(state: _BeamState, new: Padded) -> _BeamState:
    """Appends the [B, T, J] projected frames `new` to the state's, and drops those that every hypothesis has passed."""
    beam, old = state.beam, state.frames
    if old.values.shape[1] == 0:  # Known while tracing, so offline search pays nothing.
        return state._replace(frames=new)
    passed = tf.reduce_min(tf.where(beam.score > -math.inf, beam.frame, old.lengths[:, None]), axis=1)
    width = tf.shape(old.values)[1]
    rest = tf.gather(old.values, tf.minimum(passed[:, None] + tf.range(width), width - 1), batch_dims=1)
    frames = Padded(concatenate_valid(rest, old.lengths - passed, *new), old.lengths - passed + new.lengths)
    beam = beam._replace(frame=tf.maximum(beam.frame - passed[:, None], 0))
    return state._replace(beam=beam, frames=frames, offset=state.offset + passed)


def _choose_beams(rows: tf.Tensor, chosen: _Beam, others: _Beam) -> _Beam:
    """The beams of `chosen` for the [B] utterances `rows`, and those of `others` for the rest."""
    slots = _flat(rows[:, None] & tf.ones_like(chosen.frame, tf.bool))
    score, frame, on_frame = choose_rows(rows, chosen[:3], others[:3])
    return _Beam(score, frame, on_frame, choose_rows(slots, chosen.text, others.text))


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
