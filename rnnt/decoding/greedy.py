"""Batched greedy search in the graph, by label-looping (Bataev et al. 2024)."""

import dataclasses
from typing import NamedTuple

import gin
import tensorflow as tf

from rnnt.decoding.search import Hypotheses, Search, SearchResults, concatenate_labels
from rnnt.errors import UserError
from rnnt.models.base import Joiner
from rnnt.models.transducer import Transducer
from rnnt.ops.nests import choose_rows, shaped_like
from rnnt.structs import BLANK, Context, Padded, State


class GreedyState(NamedTuple):
    """Where each utterance's search stands."""

    token: tf.Tensor
    """[B] the last label, which the predictor has yet to see"""
    predictor: State
    frame: tf.Tensor
    """[B] the next frame to look at. Between chunks it counts from the next one's start."""


class _Progress(NamedTuple):
    """What `advance` returns: the position, and the labels on the way to it."""

    position: GreedyState
    labels: SearchResults
    frames_seen: tf.Tensor
    """[B]"""


class _Emission(NamedTuple):
    """[B] each: an utterance's next label, or the blank if it has none left."""

    token: tf.Tensor
    frame: tf.Tensor
    log_prob: tf.Tensor
    duration: tf.Tensor


@gin.register
@dataclasses.dataclass
class GreedySearch(Search):
    """Takes the likeliest token at each step.

    The outer loop runs the predictor once for each label of the longest result. In between, every utterance skips
    its own blanks with the joiner alone. A joiner with durations says how many frames each token skips.

    Attributes:
        max_symbols: The most labels on one frame, so that search ends even if the blank is never likely.
        lookahead: Frames that the joiner scores at a time while skipping. It changes the speed, not the result.

    Raises:
        UserError: If either is below 1.
    """

    max_symbols: int = 10
    lookahead: int = 6

    def __post_init__(self) -> None:
        if min(self.max_symbols, self.lookahead) < 1:
            raise UserError("GreedySearch.max_symbols and GreedySearch.lookahead must be at least 1.")

    def __call__(self, model: Transducer, encoded: Padded) -> Hypotheses:
        """Returns the labels of each of the whole utterances in the [B, T, D] frames `encoded`."""
        return self.resume(model, encoded, self.initial_state(model, tf.shape(encoded.values)[0]))[0]

    def initial_state(self, model: Transducer, batch_size: tf.Tensor | int) -> GreedyState:
        """Returns the state of `batch_size` utterances before their first frame, for `advance` or `resume`."""
        zeros = tf.zeros([batch_size], tf.int32)
        return GreedyState(zeros + BLANK, model.predictor.initial_state(batch_size), zeros)

    def advance(self, model: Transducer, encoded: Padded, state: State) -> State:
        """Searches the next [B, T, D] frames. The state that it returns holds every label since the last `flush`."""
        position = state.position if isinstance(state, _Progress) else state
        if type(self).resume is GreedySearch.resume:
            hypotheses, durations, position = self._search(model, encoded, position)
        else:  # A subclass's own loop, whose result has no room for durations.
            (hypotheses, position), durations = self.resume(model, encoded, position), None
        labels = SearchResults.of(hypotheses, durations)
        if not isinstance(state, _Progress):
            return _Progress(position, labels, encoded.lengths)
        labels = labels._replace(frames=labels.frames + state.frames_seen[:, None, None])
        return _Progress(position, concatenate_labels(state.labels, labels), state.frames_seen + encoded.lengths)

    def results(self, state: State) -> SearchResults:
        """Returns the labels in a state from `advance`, as one hypothesis for each utterance, with a score of 0."""
        return state.labels

    def flush(self, state: State) -> tuple[SearchResults, State]:
        """Takes the labels out of a state from `advance`, so that the state of an endless stream does not grow.

        Returns:
            The `results`, which no later frame can change, and a state with the shapes of `initial_state`. The frames
            of later results count from here.
        """
        return self.results(state), state.position

    def resume(self, model: Transducer, encoded: Padded, state: GreedyState) -> tuple[Hypotheses, GreedyState]:
        """Searches the next chunk of each utterance: `advance` and `flush` in one call.

        Args:
            model: Its predictor and joiner choose the labels.
            encoded: [B, T, D] the chunk's encoder frames.
            state: From `initial_state`, or from the call before.

        Returns:
            The chunk's labels, whose frames count from its start, and the state after it.
        """
        hypotheses, _, state = self._search(model, encoded, state)
        return hypotheses, state

    def _search(
        self, model: Transducer, encoded: Padded, state: GreedyState
    ) -> tuple[Hypotheses, tf.Tensor | None, GreedyState]:
        """As `resume`, with the labels' [B, U] durations in between, if the joiner predicts them."""
        frames = Padded(model.joiner.project_encoder(encoded.zeroed()), encoded.lengths)
        limit = tf.shape(frames.values)[1] * self.max_symbols

        def body(count: tf.Tensor, last: GreedyState, on_frame: tf.Tensor, found: list[tf.Tensor]) -> tuple:
            predicted, updated = model.predictor(last.token[:, None], last.predictor, Context())
            new = self._next_label(model.joiner, frames, model.joiner.project_predictor(predicted), last.frame)
            on_frame = tf.where(tf.equal(new.frame, last.frame), on_frame + 1, 1)
            advance = tf.maximum(new.duration, tf.cast(on_frame >= self.max_symbols, tf.int32))
            emitted = tf.not_equal(new.token, BLANK)
            token, predictor = choose_rows(emitted, (new.token, updated), (last.token, last.predictor))
            now = GreedyState(token, predictor, new.frame + tf.where(emitted, advance, 0))
            on_frame = tf.where(emitted & tf.equal(advance, 0), on_frame, 0)
            found = [tf.tensor_scatter_nd_update(x, [[count]], row[None]) for x, row in zip(found, new, strict=False)]
            return count + 1, *shaped_like((now, on_frame), (last, last.frame)), found

        zeros = tf.zeros_like(state.frame)
        # Not TensorArrays, which do not convert to ONNX.
        dtypes = tf.int32, tf.int32, tf.float32, *([tf.int32] if model.joiner.durations else [])
        arrays = [tf.zeros([limit, tf.shape(zeros)[0]], dtype) for dtype in dtypes]
        _, state, _, found = tf.while_loop(
            lambda count, last, *_: (count < limit) & tf.reduce_any(last.frame < frames.lengths),
            body,
            (tf.constant(0), state, zeros, arrays),
        )
        tokens, emitted_on, log_probs, *durations = map(tf.transpose, found)
        lengths = tf.math.count_nonzero(tokens, axis=1, dtype=tf.int32)
        state = state._replace(frame=state.frame - frames.lengths)
        return Hypotheses(tokens, lengths, emitted_on, log_probs), durations[0] if durations else None, state

    def _next_label(self, joiner: Joiner, frames: Padded, history: tf.Tensor, start: tf.Tensor) -> _Emission:
        """Skips blanks from the [B] frames `start` on, given the [B, 1, J] history."""
        look = self._jump if joiner.durations else self._scan

        def searching(found: _Emission) -> tf.Tensor:
            return tf.equal(found.token, BLANK) & (found.frame < frames.lengths)

        def body(found: _Emission) -> tuple[_Emission]:
            if start.shape[0] == 1:  # The row is searching, and an export keeps its static shapes.
                return (shaped_like(look(joiner, frames, tf.constant([0]), history, found.frame), found),)
            # Most rows find their label long before the last does. Leaving them out halves the joiner's work.
            rows = tf.cast(tf.where(searching(found))[:, 0], tf.int32)
            new = look(joiner, frames, rows, tf.gather(history, rows), tf.gather(found.frame, rows))
            updated = (tf.tensor_scatter_nd_update(a, rows[:, None], b) for a, b in zip(found, new, strict=True))
            return (shaped_like(_Emission(*updated), found),)

        zeros = tf.zeros_like(start)
        nothing = _Emission(zeros + BLANK, start, tf.cast(zeros, tf.float32), zeros)
        return tf.while_loop(lambda found: tf.reduce_any(searching(found)), body, (nothing,))[0]

    def _scan(self, joiner: Joiner, frames: Padded, rows: tf.Tensor, history: tf.Tensor, start: tf.Tensor) -> _Emission:
        """For each of `rows`, the first label within `lookahead` frames, or else a blank on the frame after them."""
        ahead, lengths = start[:, None] + tf.range(self.lookahead), tf.gather(frames.lengths, rows)
        log_probs = joiner.log_probs(joiner(_frames_at(frames, rows, ahead), history))
        top = tf.reduce_max(log_probs, -1)  # An argmax is far slower on a CPU, so only the picked frame gets one.
        emits = (top > log_probs[:, :, BLANK]) & (ahead < lengths[:, None])
        skip = tf.reduce_min(tf.where(emits, tf.range(self.lookahead), self.lookahead), axis=1)
        pick = tf.minimum(skip, self.lookahead - 1)
        picked, log_prob = (tf.gather(x, pick, batch_dims=1) for x in (log_probs, top))
        token = tf.where(skip < self.lookahead, tf.argmax(picked, -1, tf.int32), BLANK)
        return _Emission(token, tf.minimum(start + skip, lengths), log_prob, tf.zeros_like(start))

    def _jump(self, joiner: Joiner, frames: Padded, rows: tf.Tensor, history: tf.Tensor, start: tf.Tensor) -> _Emission:
        """The label on frame `start` with its duration, or else a blank on the frame to which that leads."""
        logits = joiner(_frames_at(frames, rows, start[:, None]), history)[:, 0]
        log_probs, by_duration = joiner.log_probs(logits), joiner.duration_log_probs(logits)
        token = tf.argmax(log_probs, -1, tf.int32)
        blank = tf.equal(token, BLANK)
        if not joiner.zero_duration_blank:
            by_duration = tf.where(blank[:, None] & tf.equal(joiner.durations, 0), tf.float32.min, by_duration)
        duration = tf.gather(joiner.durations, tf.argmax(by_duration, -1, tf.int32))
        skip = tf.where(blank, tf.maximum(duration, 1), 0)
        return _Emission(token, start + skip, tf.reduce_max(log_probs, -1), duration)


def _frames_at(frames: Padded, rows: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """[N, K, J] the frames at the [N, K] `places` of the [N] utterances `rows`."""
    length, flat = tf.shape(frames.values)[1], tf.reshape(frames.values, [-1, frames.values.shape[2]])
    return tf.gather(flat, rows[:, None] * length + tf.minimum(places, length - 1))
