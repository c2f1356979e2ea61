import numpy as np
import pytest
import soundfile

from rnnt.data.augment import RandomGain
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.loader import Loader
from rnnt.data.plan import Draws
from rnnt.data.shapes import Rounding, Shape


@pytest.fixture
def loader(tmp_path):
    soundfile.write(tmp_path / "tone.wav", 0.1 * np.sin(2 * np.pi * 1000 * np.arange(8000) / 8000), 8000)
    corpus = Corpus([Utterance("tone", str(tmp_path / "tone.wav"), 1.0, "abc")])
    return Loader(corpus, lambda text: [1] * len(text), 16000, [RandomGain()])


def draws(speeds, keys):
    return Draws(np.zeros(len(speeds), int), np.array(speeds), np.array(keys, np.int32))


def test_speed_changes_length_and_pitch_together(loader):
    (samples,), (length,) = loader.batches(draws([1.25], [0]))[0].audio
    assert length == 12800 and np.fft.rfftfreq(length, 1 / 16000)[np.abs(np.fft.rfft(samples)).argmax()] == 1250


def test_augmentation_follows_the_key_however_the_update_is_divided(loader):
    update = draws([1.0, 1.0], [5, 6])
    whole, parts = loader.batches(update)[0], loader.batches(update, parts=3)
    np.testing.assert_array_equal(whole.audio.values, [part.audio.values[0] for part in parts[:2]])
    assert not np.allclose(*whole.audio.values)
    assert [part.weights.tolist() for part in parts] == [[1], [1], [0]]
    assert parts[2].audio.lengths.tolist() == parts[2].labels.lengths.tolist() == [0]


def test_static_shapes_pad_with_filler(loader):
    loader.shapes = [Shape(9, 0.5, 8), Shape(3, 1.75, 8), Shape(1, 9.0, 16)]
    (batch,) = loader.batches(draws([1.0, 0.9], [0, 0]))
    assert (batch.audio.values.shape, batch.labels.values.shape) == ((3, 32000), (3, 8))
    assert batch.weights.tolist() == [1, 1, 0]


def test_rounding_only_pads(loader):
    (plain,) = loader.batches(update := draws([1.0] * 5 + [0.9], range(6)))
    loader.rounding = Rounding([Shape(9, 0.5, 8), Shape(7, 1.25, 8)])
    (batch,) = loader.batches(update)
    assert (batch.audio.values.shape, batch.labels.values.shape) == ((7, 20001), (7, 8))
    assert batch.weights.tolist() == [1] * 6 + [0] and batch.audio.lengths.tolist() == [*plain.audio.lengths, 0]
    np.testing.assert_array_equal(batch.audio.values[:6, : plain.audio.values.shape[1]], plain.audio.values)
