"""The small random models that tools/make_pretrained_fixtures.py wrote, with the outputs of transformers."""

import functools
import json
import shutil

import numpy as np
import tensorflow as tf

from rnnt.data.audio import read_audio
from rnnt.data.loader import pad
from tests.support import DEMO, ROOT

FIXTURES = ROOT / "tests/fixtures/pretrained"
INPUTS = json.loads((FIXTURES / "inputs.json").read_text())


@functools.cache
def clips():
    speech = read_audio(str(DEMO / "sample.wav"), 16000)
    return [speech[start : start + length] for start, length in zip(INPUTS["starts"], INPUTS["lengths"], strict=True)]


def batch(rows, dtype=np.float32):
    return tf.nest.map_structure(tf.constant, pad(rows, dtype))


def expected(kind):
    return np.load(FIXTURES / kind / "expected.npz")


def copy_of(kind, tmp_path):
    return shutil.copytree(FIXTURES / kind, tmp_path / kind)


def assert_frames_agree(actual, values, lengths):
    """Each frame, the last included, to 1e-3 of its own norm."""
    np.testing.assert_array_equal(actual.lengths, lengths)
    for ours, theirs, length in zip(actual.values.numpy(), values, lengths, strict=True):
        errors = np.linalg.norm(ours[:length] - theirs[:length], axis=1) / np.linalg.norm(theirs[:length], axis=1)
        assert errors.max() < 1e-3
