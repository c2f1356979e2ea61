"""Run folders of every family, with random weights that talk about as much as a trained model does."""

import numpy as np
import soundfile
import tensorflow as tf

from rnnt.config.config import Config
from rnnt.config.registry import build
from rnnt.data.loader import pad
from rnnt.module import named_weights
from rnnt.recipe import ModelRecipe
from rnnt.runs.folder import RunFolder
from rnnt.structs import Context
from tests import support

CLIP = support.DEMO / "sample.wav"
RATE = 16000
SPEECH = soundfile.read(CLIP, dtype="float32")[0]
TEXTS = ["zero one two three four", "five six seven eight nine"]

COMMON = [
    "LogMel.bins=24",
    "LogMel.normalization='global'",
    "JOINT_WIDTH=48",
    "VOCAB_SIZE=32",
    "GreedySearch.max_symbols=3",
    "ConvSubsampling.stride=4",
    "ConvSubsampling.channels=4",
    "DepthwiseSubsampling.channels=4",
    "StatelessPredictor.width=8",
    "LstmPredictor.units=24",
]


def _set(component, **settings):
    return [f"{component}.{name}={value}" for name, value in settings.items()]


_BLOCK = {"width": 32, "blocks": 1, "heads": 2, "kernel_size": 4, "expansion": 2}
FAMILIES = {
    "conformer": [
        *_set("ConformerEncoder", **_BLOCK, positions="relative", subsampling="@DepthwiseSubsampling"),
        *_set("Transducer", predictor="@LstmPredictor"),
        "LogMel.normalization='utterance'",
    ],
    "streaming": [
        *_set("StreamingConformerEncoder", **_BLOCK, positions="rotary", history=6, default_chunk=4),
        *_set("Transducer", encoder="@StreamingConformerEncoder"),
        "ModelRecipe.tokenizer=@CharacterTokenizer()",
    ],
    "lstm": [
        *_set("LstmEncoder", units=24, projection=16, layers=2, stack=2, reduction=2, reduce_after=1),
        *_set("LstmPredictor", projection=8, layer_norm=True),
        *_set("Transducer", encoder="@LstmEncoder", predictor="@LstmPredictor", joiner="@TdtJoiner"),
    ],
    "contextnet": [
        *_set("ContextNetEncoder", alpha=1, stages=[(32, 1, 2), (32, 1, 3)], layers=1, channels=32),
        *_set("Transducer", encoder="@ContextNetEncoder", joiner="@HatJoiner"),
        "PRECISION='mixed_bfloat16'",
    ],
}


def write_run(path, overrides):
    folder, config = RunFolder(path), Config([support.DIGITS], [*COMMON, *overrides])
    with config.active():
        recipe = build(ModelRecipe)
        recipe.tokenizer.train(TEXTS)
        with recipe.building(seed=1):
            model = recipe.build_model()
    _make_talkative(model)
    recipe.tokenizer.save(folder.tokenizer)
    folder.write_record({"clip_seconds": 3.2})
    (path / "config.gin").write_text(config.text())
    folder.checkpoints.save(1, {f"weights/model/{name}": x.numpy() for name, x in named_weights(model).items()})
    return path


def _batch(sequence, dtype):
    return tf.nest.map_structure(tf.constant, pad([sequence], dtype))


def _make_talkative(model):
    """Makes the logits follow the audio, and the blank win on most frames."""
    audio, joiner = _batch(SPEECH, np.float32), model.joiner
    features = model.frontend.unscaled(audio).values[0].numpy()
    model.frontend.set_statistics(features.mean(0), features.var(0))
    encoded = tf.cast(model.encode(audio, Context()).values[0], tf.float32).numpy()
    joiner.from_encoder.kernel.assign(joiner.from_encoder.kernel * 2 / encoded.std(0).mean())
    joiner.from_encoder.bias.assign(-encoded.mean(0) @ joiner.from_encoder.kernel.numpy())
    joiner.to_logits.kernel.assign(joiner.to_logits.kernel * 3)
    history = joiner.project_predictor(model.predict(_batch([1], np.int32), Context())[:, 0])
    log_probs = joiner.log_probs(joiner(joiner.project_encoder(tf.constant(encoded)), history)).numpy()
    lead = np.quantile(log_probs[:, 1:].max(1) - log_probs[:, 0], 0.7)
    joiner.to_logits.bias.assign_add(lead * tf.one_hot(0, joiner.to_logits.bias.shape[0]))


def assert_same(actual, expected):
    """The same words at the same times, and some of them. Rounding may move a confidence."""
    assert actual.text == expected.text != ""
    ours, theirs = ([(word.start, word.end, word.confidence) for word in each.words] for each in (actual, expected))
    np.testing.assert_allclose(ours, theirs, atol=5e-4)
