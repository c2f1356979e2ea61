import os
import shutil
import types

import numpy as np
import pytest

from rnnt.data import loader
from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from rnnt.system.parallel import thread_map

RATE = 8000
CORPUS = load_corpus("rnnt://demo/dev.jsonl")[:12]


@pytest.fixture
def decoded(monkeypatch):
    ids = []
    monkeypatch.setattr(loader, "read_utterance", lambda each, rate: ids.append(each.id) or read_utterance(each, rate))
    return ids


def test_each_clip_is_decoded_once_and_comes_back_the_same_whatever_its_reader_did_to_it(decoded):
    read = loader.AudioCache(CORPUS.durations.sum(), RATE)
    for _ in range(3):
        for utterance, samples in zip(CORPUS, thread_map(lambda each: read(each, RATE), CORPUS, 4), strict=True):
            np.testing.assert_array_equal(samples, read_utterance(utterance, RATE))
            samples[:] = 0
    assert sorted(decoded) == sorted(CORPUS.ids())


def test_a_corpus_that_would_fill_the_disk_is_decoded_each_time(decoded, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=4 * RATE * 100))
    read = loader.AudioCache(51, RATE)
    np.testing.assert_array_equal(read(CORPUS[0], RATE), read(CORPUS[0], RATE))
    assert len(decoded) == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
def test_a_full_disk_costs_only_speed(decoded, monkeypatch):
    monkeypatch.setattr(loader.tempfile, "TemporaryFile", lambda **options: open("/dev/full", "r+b", **options))  # noqa: SIM115
    read = loader.AudioCache(10, RATE)
    for _ in range(2):
        np.testing.assert_array_equal(read(CORPUS[0], RATE), read_utterance(CORPUS[0], RATE))
    assert len(decoded) == 2 and not read.enabled
