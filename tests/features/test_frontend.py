import functools

import numpy as np
import pytest
import tensorflow as tf

from rnnt.config.config import Config, shipped_configs
from rnnt.errors import UserError
from rnnt.features import Frontend, LogMel
from rnnt.models import stack_frames
from rnnt.structs import Padded
from rnnt.testing.components import check_frontend

NEMO = {"mel_scale": "slaney", "centered": True}


def shipped_settings():
    found = {}
    for name in shipped_configs():
        config = Config(["base.gin", name])
        keys = (key for key in config.values() if key.startswith("LogMel."))
        settings = {key.removeprefix("LogMel."): config.value(key) for key in keys}
        found.setdefault(repr(settings), pytest.param(settings, id=name))
    return list(found.values())


@pytest.mark.parametrize(
    "settings",
    [
        *shipped_settings(),
        pytest.param({"sample_rate": 8000, "bins": 40, "normalization": "utterance"}, id="utterance"),
        pytest.param(NEMO, id="centered"),
        pytest.param(NEMO | {"delay_frames": 7}, id="nemotron"),
    ],
)
def test_log_mel_keeps_the_contract(settings):
    check_frontend(functools.partial(LogMel, **settings))


class Running(Frontend):
    """The running sum of blocks of samples, with one flaw at most."""

    def __init__(self, flaw=None):
        super().__init__("running", 16000, width=4, hop=4, normalization="utterance" if flaw == "eager" else "global")
        self.flaw, self.gain = flaw, np.random.default_rng().uniform(1, 9) if flaw == "unsaved" else 1.0

    def extract(self, audio):
        return self.extract_chunk(audio, self.initial_state(tf.shape(audio.values)[0]))[0]

    def initial_state(self, batch_size):
        return tf.zeros([batch_size, 1, 4])

    def extract_chunk(self, audio, state):
        blocks, lengths = stack_frames(Padded(audio.values[..., None], audio.lengths), 4)
        x = state + self.gain * tf.cumsum(blocks, axis=1)
        state = state if self.flaw == "forgetful" else x[:, -1:]
        x -= tf.reduce_mean(x, axis=1, keepdims=True) if self.flaw == "mean" else 0
        x = tf.math.log(tf.abs(x)) if self.flaw == "log" else x
        return Padded(self.cast(x) if self.flaw == "half" else x, lengths + (self.flaw == "lengths")), state

    def check_streams(self):
        pass

    def set_statistics(self, mean, variance):
        super().set_statistics(mean, variance**0.5 if self.flaw == "deviation" else variance)


def test_a_front_end_of_ones_own_passes():
    check_frontend(Running)


@pytest.mark.parametrize(
    ("flaw", "claim"),
    [
        ("lengths", "for each hop"),
        ("mean", "padding and batch mates"),
        ("log", "silence gives finite"),
        ("deviation", "standardise"),
        ("eager", "only global normalisation streams"),
        ("forgetful", "steps over chunks"),
        ("unsaved", "weights restore it.* float32:"),
        ("half", "are float32, in mixed_"),
    ],
)
def test_a_flawed_front_end_is_caught(flaw, claim):
    with pytest.raises(AssertionError, match=claim):
        check_frontend(functools.partial(Running, flaw))


def test_a_front_end_without_a_state_says_that_it_cannot_stream():
    with pytest.raises(UserError, match="Frontend has no initial_state"):
        Frontend("plain", 16000, 4, 4).check_streams()
