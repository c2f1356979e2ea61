"""The sum over all paths through a lattice: the one recursion under every loss."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from rnnt.ops.devices import device_type
from rnnt.ops.graph import custom_gradient

Moves = Sequence[tuple[int, int]]
"""The (frames, labels) that each of the K kinds of arc advances."""

IMPOSSIBLE = -1e30
"""The score of an arc that no path may take. It is finite, so that differences of scores are never NaN."""

_CHUNK_LAYERS = 64
_ACCELERATOR_UNROLL = 8  # An iteration of a loop costs several kernels of its own, where a layer is about one.


class LatticeScores(NamedTuple):
    """The result of the forward-backward algorithm.

    Attributes:
        loss: [B] float32, minus the log of the sum over paths; infinite where there is no path. Differentiable.
        occupancy: [B, T, U+1, K] float32, the posterior probability that a path takes each arc. Not differentiable.
    """

    loss: tf.Tensor
    occupancy: tf.Tensor


def lattice_scores(
    arcs: tf.Tensor, frames: tf.Tensor, labels: tf.Tensor, moves: Moves = ((1, 0), (0, 1))
) -> LatticeScores:
    """Sums over every alignment of a transducer lattice, one anti-diagonal at a time, in float32.

    Args:
        arcs: [B, T, U+1, K] the log-score of leaving cell (t, u) by each move. The padding may hold anything.
        frames: [B] int32, the number of valid frames in each row.
        labels: [B] int32, the number of valid labels in each row.
        moves: The (frames, labels) that each kind of arc advances; by default the blank, then the label.
            A path ends with a move that emits no label and lands just past the last frame.

    Returns:
        The [B] loss, differentiable in `arcs`, and the [B, T, U+1, K] posterior probability of each arc.
    """

    @custom_gradient
    def differentiable(arcs: tf.Tensor) -> tuple:
        length = tf.shape(arcs)[1]
        t = tf.range(length)[:, None]
        u = tf.range(tf.shape(arcs)[2])
        frames_left = frames[:, None, None] - t
        labels_left = labels[:, None, None] - u
        layered = []
        for scores, (skipped, emitted) in zip(tf.unstack(arcs, len(moves), axis=-1), moves, strict=True):
            allowed = (skipped + emitted <= frames_left) & (emitted <= labels_left)
            layered.append(_skew(tf.where(allowed, scores, IMPOSSIBLE)))
        steps = [(skipped + emitted, emitted) for skipped, emitted in moves]
        total, posteriors = sum_paths(layered, steps, frames + labels, tf.equal(u, labels[:, None]))
        occupancy = tf.stack([_unskew(posterior, length) for posterior in posteriors], axis=-1)
        return (-total, occupancy), lambda upstream, _: -upstream[:, None, None, None] * occupancy

    loss, occupancy = differentiable(tf.cast(arcs, tf.float32))
    return LatticeScores(loss, tf.stop_gradient(occupancy))


def sum_paths(
    arcs: Sequence[tf.Tensor], steps: Moves, last_layer: tf.Tensor, final: tf.Tensor
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The forward-backward algorithm on a graph of L layers of P nodes, whose paths start at node 0 of layer 0.

    Args:
        arcs: For each of `steps`, [L, B, P] log-scores by the node that the arc leaves.
        steps: The (layers, nodes) that each kind of arc advances: at least one layer.
        last_layer: [B] the layer in which paths end; below L.
        final: [B, P] true for the nodes of that layer in which they may end.

    Returns:
        [B] the log of the sum over paths, and each arc's posterior probability, shaped like `arcs`.
    """
    layers, batch, nodes = tf.unstack(tf.shape(arcs[0]))
    arcs = [tf.maximum(tf.stop_gradient(arc), IMPOSSIBLE) for arc in arcs]  # Or a tape would record the loop.
    # The backward pass is a forward pass through the mirrored graph, so one loop over twice the batch does both.
    arriving = [
        tf.concat([_delay(arc, *step), tf.reverse(arc, [0, 2])], axis=1) for arc, step in zip(arcs, steps, strict=True)
    ]
    origin = tf.broadcast_to(tf.equal(tf.range(nodes), 0), [batch, nodes])
    sums = _sweep(
        arriving,
        steps,
        first_layer=tf.concat([tf.zeros_like(last_layer), layers - 1 - last_layer], axis=0),
        sources=tf.concat([origin, tf.reverse(final, [1])], axis=0),
    )
    alpha = sums[:, :batch]
    mirrored = sums[:, batch:]
    total = mirrored[-1, :, -1]
    possible = ~(total < IMPOSSIBLE / 2)  # NaN stays NaN.
    alpha -= tf.where(possible, total, -IMPOSSIBLE)[:, None]
    posteriors = []
    for arc, step in zip(arcs, steps, strict=True):
        beta = tf.reverse(_delay(mirrored, *step), [0, 2])
        posteriors.append(tf.exp(alpha + arc + beta))
    if all(advance == 1 for advance, _ in steps):
        # Every path then leaves each layer once. Dividing by that sum removes most rounding of long utterances.
        scale = 1 / tf.maximum(tf.reduce_sum(tf.add_n(posteriors), axis=2, keepdims=True), 0.5)
        posteriors = [posterior * scale for posterior in posteriors]
    return tf.where(possible, total, float("-inf")), posteriors


def _sweep(arriving: Sequence[tf.Tensor], steps: Moves, first_layer: tf.Tensor, sources: tf.Tensor) -> tf.Tensor:
    """[L, B, P] the log-sum of the paths from `sources` in `first_layer` to each node.

    Rows lie end to end in one vector, since arcs that would cross from one into the next are impossible. The vector
    is padded to a power of two and goes through XLA some layers at a time, so only a few shapes are ever compiled.
    """
    layers, batch, nodes = tf.unstack(tf.shape(arriving[0]))
    size = batch * nodes
    chunks = (layers + _CHUNK_LAYERS - 1) // _CHUNK_LAYERS
    widths = tf.constant([2**power for power in range(9, 31)])
    width = tf.reduce_min(tf.where(widths >= size, widths, widths[-1]))
    flat = [tf.reshape(arc, [layers, size]) for arc in arriving]
    starts = tf.pad(tf.reshape(tf.where(sources, first_layer[:, None], -1), [-1]), [[0, width - size]])
    unrolled_layers = 1 if device_type() == "CPU" else _ACCELERATOR_UNROLL
    sweep_chunk = _chunk_sweeper(tuple(steps), unrolled_layers)

    def body(chunk: tf.Tensor, recent: tf.Tensor, sums: tf.TensorArray) -> tuple:
        rows = tf.minimum(chunk * _CHUNK_LAYERS + tf.range(_CHUNK_LAYERS), layers - 1)
        arcs = tf.stack([tf.gather(arc, rows) for arc in flat], axis=1)
        arcs = tf.pad(arcs, [[0, 0], [0, 0], [0, width - size]])
        found, recent = sweep_chunk(arcs, recent, starts - chunk * _CHUNK_LAYERS)
        return chunk + 1, recent, sums.write(chunk, found[:, :size])

    nothing = tf.fill([max(back for back, _ in steps), width], IMPOSSIBLE)
    sums = tf.while_loop(
        lambda chunk, *_: chunk < chunks,
        body,
        (0, nothing, tf.TensorArray(tf.float32, chunks)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([nothing.shape[0], None]), tf.TensorShape(None)),
    )[2]
    return tf.reshape(sums.stack(), [-1, batch, nodes])[:layers]


@functools.cache
def _chunk_sweeper(steps: tuple[tuple[int, int], ...], unrolled_layers: int) -> Callable:
    depth = max(back for back, _ in steps)
    iterations = _CHUNK_LAYERS // unrolled_layers

    def sweep_chunk(arcs: tf.Tensor, recent: tf.Tensor, starts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The sums of a chunk's layers, and of the last `depth` layers, newest first."""

        def sum_layer(layer: tf.Tensor, recent: tf.Tensor) -> tf.Tensor:
            terms = []
            for kind, (back, shift) in enumerate(steps):
                origins = tf.pad(recent[back - 1], [[shift, 0]], constant_values=IMPOSSIBLE)[: tf.size(starts)]
                terms.append(origins + arcs[layer, kind])
            return tf.where(tf.equal(starts, layer), 0.0, _log_sum(terms))

        def body(iteration: tf.Tensor, recent: tf.Tensor, sums: tf.TensorArray) -> tuple:
            found = []
            for offset in range(unrolled_layers):
                found.append(sum_layer(iteration * unrolled_layers + offset, recent))
                recent = tf.concat([found[-1][None], recent[:-1]], axis=0)
            return iteration + 1, recent, sums.write(iteration, tf.concat(found, axis=0))

        start = 0, recent, tf.TensorArray(tf.float32, iterations)
        _, recent, sums = tf.while_loop(lambda iteration, *_: iteration < iterations, body, start)
        return tf.reshape(sums.stack(), [_CHUNK_LAYERS, -1]), recent

    signature = [
        tf.TensorSpec([_CHUNK_LAYERS, len(steps), None]),
        tf.TensorSpec([depth, None]),
        tf.TensorSpec([None], tf.int32),
    ]
    return tf.function(sweep_chunk, input_signature=signature, jit_compile=True, autograph=False)


def _log_sum(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    if len(terms) == 2:
        return tf.maximum(*terms) + tf.math.log1p(tf.exp(-tf.abs(terms[0] - terms[1])))
    stacked = tf.stack(terms)
    largest = tf.reduce_max(stacked, axis=0)
    return largest + tf.math.log(tf.reduce_sum(tf.exp(stacked - largest), axis=0))


def _delay(x: tf.Tensor, layers: int, nodes: int) -> tf.Tensor:
    """Moves [L, B, P] scores to later layers and nodes."""
    return tf.slice(tf.pad(x, [[layers, 0], [0, 0], [nodes, 0]], constant_values=IMPOSSIBLE), [0, 0, 0], tf.shape(x))


def _skew(x: tf.Tensor) -> tf.Tensor:
    """[B, T, P] to [T + P, B, P], cell (t, u) moving to (t + u, u): each anti-diagonal becomes a layer."""
    batch, length, positions = tf.unstack(tf.shape(x))
    rows = tf.pad(tf.transpose(x, [0, 2, 1]), [[0, 0], [0, 0], [0, positions + 1]], constant_values=IMPOSSIBLE)
    layers = length + positions  # Rows read one shorter than they were written each start one later.
    rows = tf.reshape(rows, [batch, -1])[:, : positions * layers]
    return tf.transpose(tf.reshape(rows, [batch, positions, layers]), [2, 0, 1])


def _unskew(x: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    layers, batch, positions = tf.unstack(tf.shape(x))
    rows = tf.pad(tf.reshape(tf.transpose(x, [1, 2, 0]), [batch, -1]), [[0, 0], [0, positions]])
    return tf.transpose(tf.reshape(rows, [batch, positions, layers + 1])[:, :, :length], [0, 2, 1])


def never_negative(loss: tf.Tensor) -> tf.Tensor:
    """Clamps a [B] loss at zero, where rounding took it just below. The gradient is left as it is."""
    return loss - tf.stop_gradient(tf.minimum(loss, 0.0))
