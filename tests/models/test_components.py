import numpy as np
import pytest
import tensorflow as tf

from rnnt.data.loader import pad
from rnnt.errors import UserError
from rnnt.features import LogMel
from rnnt.losses import PrunedLoss, TransducerObjective
from rnnt.models import (
    AdditiveJoiner,
    ConformerEncoder,
    LstmEncoder,
    LstmPredictor,
    StatelessPredictor,
    StreamingConformerEncoder,
    Transducer,
)
from rnnt.models.encoders.subsampling import stack_frames
from rnnt.module import named_weights
from rnnt.optimizers import Sgd
from rnnt.runners import TrainRunner
from rnnt.structs import Batch, Context, Padded


def conformer(input_width, **options):
    return ConformerEncoder(
        input_width, **{"width": 8, "blocks": 2, "heads": 2, "kernel_size": 4, "dropout": 0} | options
    )


def small_model(
    predictor=StatelessPredictor, vocabulary=6, encoder=conformer, joiner=AdditiveJoiner, frontend=None, **options
):
    return Transducer(
        vocabulary,
        frontend=frontend or (lambda: LogMel(bins=10)),
        encoder=lambda input_width: encoder(input_width, **options),
        predictor=lambda vocabulary: predictor(vocabulary, 8, 2, dropout=0),
        joiner=lambda **sizes: joiner(**sizes, width=8),
    )


@pytest.mark.parametrize("factor", [1, 2, 3, 5])
def test_stacking_frames_is_right_for_every_length(factor):
    values = np.random.default_rng(0).normal(size=(12, 11, 2)).astype("f")
    stacked = stack_frames(Padded(tf.constant(values), tf.range(12)), factor)
    for length, (row, count) in enumerate(zip(stacked.values.numpy(), stacked.lengths.numpy(), strict=True)):
        assert count == -(-length // factor)
        np.testing.assert_array_equal(
            row[:count].ravel(), [*values[length, :length].ravel(), *[0] * (-length % factor * 2)]
        )


def test_a_chunked_frame_sees_its_chunk_and_its_history_only():
    encoder = StreamingConformerEncoder(10, width=8, blocks=1, heads=2, kernel_size=1, history=3)
    values = tf.random.stateless_normal([1, 64, 10], [0, 0])
    with tf.GradientTape() as tape:
        tape.watch(values)
        frame = encoder(Padded(values, tf.constant([64])), Context(chunk=4)).values[0, 9, 0]
    seen = np.flatnonzero(tape.gradient(frame, values).numpy().any(axis=2))
    assert seen.tolist() == list(range(5 * 4 - 3, 12 * 4))  # Frames 5 to 11, and the subsampling's reach.


def test_each_update_draws_one_of_the_training_chunks_on_all_its_shards():
    encoder = StreamingConformerEncoder(10, width=8, blocks=1, heads=2, dropout=0, training_chunks=(2, None))
    features = Padded(tf.random.stateless_normal([1, 32, 10], [0, 0]), tf.constant([32]))
    options = [encoder(features, Context(chunk=chunk)).values for chunk in (2, None)]

    def drawn(step, shard):
        values = encoder(features, Context(True, step, shard=shard)).values
        return [np.allclose(values, option, atol=1e-6) for option in options].index(True)

    draws = [drawn(step, 0) for step in range(8)]
    assert set(draws) == {0, 1} and draws == [drawn(step, 1) for step in range(8)]


@pytest.mark.parametrize("samples", [1, 1280, 1281, 5000])
def test_windows_of_samples_give_what_the_whole_audio_gives(samples):
    model = small_model(encoder=lambda input_width: StreamingConformerEncoder(input_width, 8, 1, 2, history=3))
    audio = np.random.default_rng(0).normal(size=samples).astype("f")
    state, advance, found = model.initial_state(1), model.chunk_samples(2), []
    for start in range(0, samples, advance):
        window = np.full((1, advance + model.frontend.lookahead), np.nan, "f")
        real = audio[start : start + window.size]
        window[0, : len(real)] = real
        encoded, state = model.encode_chunk(Padded(tf.constant(window), tf.constant([len(real)])), state)
        found += list(encoded.values[0, : encoded.lengths[0]])
    whole = model.encode(Padded(tf.constant(audio[None]), tf.constant([samples])), Context(chunk=2))
    np.testing.assert_allclose(found, whole.values[0], atol=1e-4, equal_nan=False)


def test_a_model_says_why_it_cannot_use_a_chunk():
    with pytest.raises(UserError, match="ConformerEncoder needs the whole"):
        small_model().chunk_frames(320)
    model = small_model(encoder=lambda input_width: LstmEncoder(input_width, 8, None, 3))
    assert (model.chunk_frames(180), model.chunk_frames(None)) == (3, None)
    with pytest.raises(UserError, match=r"60 ms frames\. Try --chunk_ms=120"):
        model.chunk_frames(100)
    model.frontend.normalization = "utterance"
    with pytest.raises(UserError, match=r"LogMel\.normalization"):
        model.initial_state(1)


@pytest.mark.slow
def test_every_weight_gets_a_gradient_and_xla_gives_the_same():
    """With the pruned loss, which makes the exact loss's two calls and has weights besides."""
    objective = TransducerObjective(
        small_model(LstmPredictor, blocks=1, convolution_norm="batch"), PrunedLoss, ctc_weight=0.3
    )
    rng, gradients = np.random.default_rng(0), []
    audio = pad([rng.normal(size=count) for count in (6000, 4100, 0)], np.float32)
    batch = Batch(audio, pad([[1, 2, 3], [4], []], np.int32), np.array([1, 1, 0], "f"), np.zeros(3, np.int32))
    for jit in (False, True):
        runner = TrainRunner(objective, objective, Sgd(0.0), Batch.spec(), jit_compile=jit)
        assert runner.update([batch]).applied
        gradients.append(runner.gradients())
    assert gradients[0].keys() == {name for name, weight in named_weights(objective).items() if weight.trainable}
    for name, gradient in gradients[0].items():
        assert gradient.any(), name
        np.testing.assert_allclose(gradients[1][name], gradient, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ConformerEncoder(8, positions="absolute"), "positions is 'absolute', but it takes one of"),
        (lambda: ConformerEncoder(8, width=6, heads=2), "even width"),
        (lambda: StreamingConformerEncoder(8, training_chunks=[0]), "training_chunks is"),
        (lambda: StreamingConformerEncoder(8, 8, 1, 2, training_chunks=[]), "training_chunks is empty"),
        (lambda: LstmEncoder(8, layers=2, reduce_after=2), "below its 2 layers"),
        (lambda: StatelessPredictor(6, dropout=1.0), "dropout is 1.0"),
        (lambda: AdditiveJoiner(8, 8, 6, activation="gelu"), "one of 'tanh', 'relu'"),
        (lambda: LogMel(delay_frames=-1), "delay_frames is -1"),
        (lambda: PrunedLoss(8, 8, 6, band=1), "lets no label through"),
        (lambda: PrunedLoss(8, 8, 6, encoder_smoothing=0.8), "add up to less than 1"),
    ],
)
def test_a_wrong_setting_is_refused_without_gin_too(make, message):
    with pytest.raises(UserError, match=message):
        make()
