"""The pruned transducer loss (Kuang et al. 2022)."""

from collections.abc import Sequence
from typing import Annotated

import gin
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Count, Natural, NonNegative, Range
from rnnt.config.validation import checked
from rnnt.errors import UserError
from rnnt.losses.base import Loss, Terms
from rnnt.losses.fused import joint_scores
from rnnt.losses.regularizers import Regularizer, regularized_scores
from rnnt.models.base import Joiner
from rnnt.models.layers import Linear, TokenLogits
from rnnt.ops.devices import op_by_op_on_gpu
from rnnt.structs import BLANK, Context, Padded


@gin.register
@checked
class PrunedLoss(Loss):
    """The pruned transducer loss: the joiner runs only on a band of the lattice around the likely alignments.

    A simple joiner, which adds an encoder's and a predictor's logits, finds that band and is trained by a loss of its
    own. The lattice must have plain blank and label arcs, so a `TdtJoiner` needs `ExactLoss`.

    Args:
        encoder_width: The last dimension of the encoder's output. The objective fills it in, and the next two.
        predictor_width: The last dimension of the predictor's output.
        vocabulary: The number of tokens, with the blank.
        band: Label positions kept on each frame. An utterance with too many labels a frame gets a wider one.
        simple_weight: The weight of the simple joiner's own loss, after the warm-up.
        predictor_smoothing: The fraction of the simple joiner's scores that comes from the predictor alone.
        encoder_smoothing: The fraction that comes from the encoder and a unigram prior alone.
        warmup_steps: Over this many updates the pruned term's weight rises from 0.1 to 1, and the simple term's falls
            from 1 to `simple_weight`, since the band is poor at first.
        block_size: As in `ExactLoss`.
        regularizers: As in `ExactLoss`. They act on both lattices.

    Raises:
        UserError: If the two smoothing fractions add up to 1 or more.
    """

    def __init__(
        self,
        encoder_width: int,
        predictor_width: int,
        vocabulary: int,
        band: Annotated[int, Range(at_least=2, advice="A narrower band lets no label through.")] = 5,
        simple_weight: NonNegative = 0.5,
        predictor_smoothing: BelowOne = 0.25,
        encoder_smoothing: BelowOne = 0.0,
        warmup_steps: Natural = 2000,
        block_size: Count | None = None,
        regularizers: Sequence[Regularizer] = (),
    ) -> None:
        super().__init__("pruned_loss")
        if predictor_smoothing + encoder_smoothing >= 1:
            raise UserError("PrunedLoss's predictor_smoothing and encoder_smoothing must add up to less than 1.")
        self.band = band
        self.simple_weight = simple_weight
        self.predictor_smoothing = predictor_smoothing
        self.encoder_smoothing = encoder_smoothing
        self.warmup_steps = warmup_steps
        self.block_size = block_size
        self.regularizers = tuple(regularizers)
        self.from_encoder = TokenLogits("from_encoder", encoder_width, vocabulary, gain=0.25)
        self.from_predictor = Linear("from_predictor", predictor_width, vocabulary, gain=0.25)

    def call(
        self, encoded: Padded, predicted: tf.Tensor, labels: Padded, joiner: Joiner, context: Context
    ) -> tuple[tf.Tensor, Terms]:
        """Returns the [B] weighted loss, and the unweighted terms `pruned` and `simple`. See `Loss.call`.

        Raises:
            UserError: If the joiner has other arcs than the blank and the label.
        """
        if joiner.moves != Joiner.moves:
            raise UserError(f"PrunedLoss cannot prune the lattice of a {type(joiner).__name__}. Use ExactLoss.")
        lattice = encoded.lengths, labels.lengths, joiner.moves, context
        simple = regularized_scores(self.regularizers, self.simple_scores(encoded, predicted, labels), *lattice)
        cells = choose_band(simple.occupancy, encoded.lengths, labels.lengths, self.band)
        arcs = joint_scores(joiner, encoded, predicted, labels, context, cells, self.block_size)
        pruned = regularized_scores(self.regularizers, arcs, *lattice).loss
        step = tf.cast(context.step, tf.float32)
        warmup_left = tf.nn.relu(1 - step / self.warmup_steps) if self.warmup_steps else 0.0
        simple_weight = self.simple_weight + (1 - self.simple_weight) * warmup_left
        loss = (1 - 0.9 * warmup_left) * pruned + simple_weight * simple.loss
        return loss, {"pruned": pruned, "simple": simple.loss}

    def simple_scores(self, encoded: Padded, predicted: tf.Tensor, labels: Padded) -> tf.Tensor:
        """Scores the whole lattice with the simple joiner, whose softmax normalisers are one matrix product.

        Args:
            encoded: [B, T, D] the encoder's output.
            predicted: [B, U+1, D] the predictor's output.
            labels: [B, U] int32 token ids.

        Returns:
            [B, T, U+1, 2] float32 smoothed log-probabilities of the blank and of the next label.
        """
        prefixes = Padded(predicted, labels.lengths + 1)
        # As in the paper, am is the acoustic side (the encoder) and lm the language side (the predictor).
        am = _minus_max(self.from_encoder(encoded.zeroed()))
        lm = _minus_max(self.from_predictor(prefixes.zeroed()))
        am_mass = tf.exp(am)
        lm_mass = tf.exp(lm)
        next_labels = tf.pad(labels.zeroed(), [[0, 0], [0, 1]])
        tokens = tf.stack([tf.fill(tf.shape(next_labels), BLANK), next_labels], axis=-1)  # [B, U+1, 2]

        am_arcs = _pick(am, tokens)
        lm_arcs = tf.gather(lm, tokens, batch_dims=2)[:, None]
        normalizer = _log(tf.matmul(am_mass, lm_mass, transpose_b=True))[..., None]
        scores = (1 - self.predictor_smoothing - self.encoder_smoothing) * (am_arcs + lm_arcs - normalizer)
        totals = tf.reduce_sum(lm_mass, axis=-1, keepdims=True)
        if self.predictor_smoothing:
            scores += self.predictor_smoothing * (lm_arcs - _log(totals)[:, None])
        if self.encoder_smoothing:
            # The prior is each utterance's own, so that batch mates change nothing. Its scale cancels.
            prior = tf.reduce_sum(Padded(lm_mass / totals, prefixes.lengths).zeroed(), axis=1, keepdims=True)
            normalizer = _log(tf.matmul(am_mass, prior, transpose_b=True))[..., None]
            scores += self.encoder_smoothing * (am_arcs + _pick(_log(prior), tokens) - normalizer)
        return scores


def choose_band(occupancy: tf.Tensor, frames: tf.Tensor, labels: tf.Tensor, band: int) -> tf.Tensor:
    """Chooses, for each frame, the consecutive label positions that the real joiner will score.

    Args:
        occupancy: [B, T, U+1, 2] posterior probabilities of the simple joiner's blank and label arcs.
        frames: [B] int32, the number of valid frames in each row.
        labels: [B] int32, the number of valid labels in each row.
        band: Positions on each frame. A row with more labels than that lets through gets a wider band.

    Returns:
        [B, T, U+1] bool, true on a band that holds much of the occupancy and at least one whole path.
    """
    t = tf.range(tf.shape(occupancy)[1])
    u = tf.range(tf.shape(occupancy)[2])
    frames = tf.maximum(frames, 1)[:, None]
    labels = labels[:, None]
    climb = tf.maximum(band - 1, (labels + frames - 1) // frames)  # [B, 1] labels that one frame may emit
    highest = tf.maximum(labels - climb, 0)

    # The paper's lower bound on what a band keeps: blanks that leave it, less the labels that enter it from below.
    blank, label = tf.unstack(occupancy, 2, axis=-1)
    offsets = u[:, None] - u
    inside = tf.cast((offsets >= 0) & (offsets <= climb[..., None]), tf.float32)  # [B, position, start]
    kept = blank @ inside - tf.pad(label, [[0, 0], [0, 0], [1, 0]])[..., :-1]
    starts = tf.argmax(tf.where((u <= highest)[:, None], kept, -2.0), axis=-1, output_type=tf.int32)

    # A path needs starts that go from 0 to `highest`, never fall, and rise by at most `climb` a frame.
    lowest = tf.minimum(highest - (frames - 1 - t) * climb, highest)
    starts = _running_max(tf.minimum(tf.maximum(starts, lowest), tf.minimum(t * climb, highest)))
    starts = t * climb + _suffix_max(starts - t * climb)
    return (u >= starts[..., None]) & (u <= (starts + climb)[..., None])


def _running_max(values: tf.Tensor) -> tf.Tensor:
    return tf.reverse(_suffix_max(tf.reverse(values, [1])), [1])


def _suffix_max(values: tf.Tensor) -> tf.Tensor:
    """[B, T] the largest value from each place on, by doubling: TensorFlow has no cumulative maximum."""
    length = tf.shape(values)[1]

    def body(reach: tf.Tensor, best: tf.Tensor) -> tuple:
        ahead = tf.gather(best, tf.minimum(tf.range(length) + reach, length - 1), axis=1)
        return 2 * reach, tf.ensure_shape(tf.maximum(best, ahead), values.shape)

    # A GPU gathers int32 values itself but leaves their maximum to the host, which would wait in every iteration.
    dtype = tf.int64 if op_by_op_on_gpu() else values.dtype
    _, best = tf.while_loop(lambda reach, _: reach < length, body, (1, tf.cast(values, dtype)))
    return tf.cast(best, values.dtype)


def _pick(scores: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    """[B, T, V] scores at [B, U+1, 2] tokens, as [B, T, U+1, 2]."""
    return tf.gather(scores, tokens, axis=2, batch_dims=1)


def _minus_max(logits: tf.Tensor) -> tf.Tensor:
    logits = tf.cast(logits, tf.float32)
    return logits - tf.stop_gradient(tf.reduce_max(logits, axis=-1, keepdims=True))


def _log(mass: tf.Tensor) -> tf.Tensor:
    return tf.math.log(mass + 1e-30)  # The two sides can disagree so much that their product underflows.
