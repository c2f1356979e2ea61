import numpy as np
import pytest
import tensorflow as tf

from rnnt.data.loader import pad
from rnnt.features import LogMel
from rnnt.structs import Padded
from tests.support import ROOT


@pytest.mark.parametrize(("rate", "bins"), [(16000, 80), (8000, 40)])
def test_equals_librosa(rate, bins):
    stored = np.load(ROOT / "tests/fixtures/librosa_log_mel.npz")  # From tools/make_log_mel_fixture.py.
    ours = LogMel(rate, bins)(pad([stored[f"samples_{rate}"]], np.float32))
    assert ours.lengths.tolist() == [26]
    np.testing.assert_allclose(ours.values[0], np.log(stored[f"energies_{rate}"][:26] + 1e-7), atol=2e-3)


@pytest.mark.parametrize("normalization", ["global", "utterance"])
def test_padding_changes_nothing(normalization):
    frontend, rng = LogMel(normalization=normalization), np.random.default_rng(0)
    clips = [rng.normal(size=count) for count in (0, 1, 159, 160, 161, 401, 3000)]
    audio = tf.nest.map_structure(tf.constant, pad(clips, np.float32))
    together = frontend(Padded(tf.where(audio.mask(), audio.values, np.nan), audio.lengths))
    assert together.lengths.numpy().tolist() == [0, 1, 1, 1, 2, 3, 19]
    for clip, values, length in zip(clips, *together, strict=True):
        alone = frontend(pad([clip], np.float32)).values[0, :length]
        np.testing.assert_allclose(values[:length], alone, atol=1e-4, equal_nan=False)


def test_training_features_have_zero_mean_and_unit_variance(trained):
    data = trained.stepper.data
    batches = [batch for draws in data.epoch(0) for batch in data.load(draws._replace(speeds=draws.speeds**0))]
    features = [trained.model.frontend(tf.nest.map_structure(tf.constant, batch.audio)) for batch in batches]
    frames = np.concatenate([each.values[each.mask()] for each in features])
    np.testing.assert_allclose([frames.mean(0), frames.std(0) - 1], 0, atol=1e-3)
