import functools
import re
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from rnnt import Recognizer
from rnnt.config.registry import build
from rnnt.decoding.backend import Clip
from rnnt.fine_tuning.transfer import LoadingPlan
from rnnt.losses import ExactLoss
from rnnt.models import attention
from rnnt.module import named_weights
from rnnt.pretrained.hub import Tensors
from rnnt.pretrained.open import open_model
from rnnt.pretrained.parakeet_config import read_architecture
from rnnt.pretrained.parakeet_weights import conversion_rules
from rnnt.recipe import ModelRecipe
from rnnt.structs import Context, Padded
from rnnt.testing.harness import noise, with_nan_padding
from tests.pretrained.models import FIXTURES, INPUTS, assert_frames_agree, batch, clips, expected


@functools.cache
def load(kind):
    """With the attention of the published models, which are wide."""
    folder = open_model(FIXTURES / kind)
    with folder.config().active(), mock.patch.object(attention, "_SHIFT_FROM_WIDTH", 16):
        if kind == "ctc":
            model, fine_tuning = build(ModelRecipe).model(vocabulary=5), build("FineTuning")
            assert {name.split("/")[0] for name in LoadingPlan(fine_tuning, model, folder.weights()[0]).load().new} == {
                "predictor",
                "joiner",
            }
        else:
            _, model = folder.build_model()
            folder.load_weights(model)
    return model


@pytest.mark.parametrize("kind", ["tdt", "rnnt", "streaming", "ctc"])
def test_features_and_encoder_frames_equal_transformers_for_every_remainder(kind):
    model, theirs = load(kind), expected(kind)
    features, delay = model.frontend(batch(clips())), 7 if kind == "streaming" else 0
    undelayed = Padded(features.values[:, delay:], features.lengths - delay)
    assert sorted(theirs["feature_lengths"] % 8) == list(range(8))
    assert_frames_agree(undelayed, theirs["features"], theirs["feature_lengths"])
    assert_frames_agree(model.encoder(features, Context()), theirs["encoded"], theirs["encoded_lengths"])


@pytest.mark.parametrize("kind", ["tdt", "streaming"])
def test_subsampling_in_pieces_changes_nothing(kind):
    subsampling = load(kind).encoder.subsampling
    features = noise([127, 128, 129, 250, 300, 0], 300, load(kind).frontend.width)
    whole, pieces = (subsampling(with_nan_padding(features), in_pieces=each).zeroed() for each in (False, True))
    np.testing.assert_allclose(pieces, whole, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("kind", ["tdt", "rnnt", "streaming"])
def test_transcripts_equal_transformers_alone_and_in_a_batch(kind):
    recognizer, texts = Recognizer.load(FIXTURES / kind), [" ".join(text.split()) for text in expected(kind)["texts"]]
    assert len(set(texts)) > 2
    assert [each.text for each in recognizer.transcribe_many(clips(), 16000)] == texts
    assert [recognizer.transcribe(clip, 16000).text for clip in clips()] == texts


@pytest.mark.parametrize("chunk", [1, 2, 4])
def test_the_streaming_model_gives_transformers_frames_chunk_by_chunk(chunk):
    model, audio, theirs = load("streaming"), batch(clips()), expected("streaming")
    advance, state, parts = model.chunk_samples(chunk), model.initial_state(len(clips())), []
    samples, step = tf.pad(audio.values, [[0, 0], [0, 2 * advance]]), tf.function(model.encode_chunk, autograph=False)
    for start in range(0, audio.values.shape[1] + model.frontend.delay, advance):
        window = Padded(samples[:, start : start + advance], tf.clip_by_value(audio.lengths - start, 0, advance))
        encoded, state = step(window, state)
        parts.append(encoded)
    streamed = Padded(tf.concat([part.values for part in parts], 1), sum(part.lengths for part in parts))
    assert_frames_agree(streamed, theirs[f"encoded_in_chunks_of_{chunk}"], theirs["encoded_lengths"])


def test_a_stream_gives_transformers_transcript():
    recognizer = Recognizer.load(FIXTURES / "streaming")
    for clip, text in zip(clips(), expected("streaming")["texts"], strict=True):
        stream = recognizer.stream()
        for block in np.array_split(clip, 7):
            stream.feed(block)
        assert stream.finish().text == " ".join(text.split())


def test_the_tdt_loss_and_its_gradients_equal_transformers():
    model, labels = load("tdt"), batch([np.add(row, 1) for row in INPUTS["labels"]], np.int32)
    # Biases are sums of theirs, and a subsampling mix enters such a sum, so those gradients do not map as values do.
    summed = re.compile(r"bias|convolutions/./mix")
    weights = {name: each for name, each in named_weights(model).items() if each.trainable and not summed.search(name)}
    with tf.GradientTape() as tape:
        encoded, predicted = model.encode(batch([clips()[-1], clips()[0]]), Context()), model.predict(labels, Context())
        losses, _ = ExactLoss()(encoded, predicted, labels, model.joiner, Context())
    np.testing.assert_allclose(losses, expected("tdt")["losses"], rtol=1e-4)
    rules = conversion_rules(read_architecture(str(FIXTURES / "tdt"), "tdt"))
    gradients = Tensors(str(FIXTURES / "tdt/gradients"))
    for name, ours in tape.gradient(losses, {name: weight.value for name, weight in weights.items()}).items():
        theirs = rules[name].convert(*map(gradients.read, rules[name].sources))
        assert np.linalg.norm(tf.convert_to_tensor(ours) - theirs) < 1e-3 * np.linalg.norm(theirs), name


def test_a_stream_decodes_the_frame_that_follows_its_last_chunk():
    recognizer = Recognizer.load(FIXTURES / "streaming")
    for clip in clips():
        stream = recognizer.stream()
        stream.feed(clip[:7680])  # Three whole chunks.
        (offline,) = recognizer._backend.decode([Clip(0, clip[:7680])])
        assert stream.finish().text == recognizer._backend.tokenizer.decode(offline.tokens)
