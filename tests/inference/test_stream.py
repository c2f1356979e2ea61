import pickle

import hypothesis
import numpy as np
import pytest
import soxr
import tensorflow as tf
from hypothesis import strategies

from rnnt import Recognizer
from rnnt.errors import UserError
from tests.inference.runs import RATE, SPEECH, assert_same

FAMILIES = ["streaming", "lstm"]


def streamed(stream, blocks):
    texts = [stream.feed(block).text for block in blocks]
    result = stream.finish()
    assert all(later.startswith(text) for text, later in zip(texts, [*texts[1:], result.text], strict=True))
    return result


@pytest.mark.parametrize("family", FAMILIES)
@hypothesis.given(
    length=strategies.integers(14000, len(SPEECH)) | strategies.sampled_from([15360, 15361, 15599, 15600, 15601]),
    cuts=strategies.lists(strategies.integers(0, len(SPEECH)), max_size=12),
)
@hypothesis.settings(max_examples=12)
def test_any_cuts_give_the_words_of_the_whole(recognizer_of, family, length, cuts):
    recognizer, audio = recognizer_of(family, chunk_ms=120), SPEECH[:length]
    assert_same(streamed(recognizer.stream(), np.split(audio, sorted(cuts))), recognizer.transcribe(audio, RATE))


def test_single_samples_odd_bytes_stereo_and_other_rates(recognizer_of):
    recognizer = recognizer_of("streaming", chunk_ms=120)
    expected, integers = recognizer.transcribe(SPEECH, RATE), (SPEECH * 32768).astype("<i2")
    data = integers.tobytes()
    assert_same(streamed(recognizer.stream(), SPEECH), expected)
    assert_same(streamed(recognizer.stream(), [data[i : i + 333] for i in range(0, len(data), 333)]), expected)
    assert_same(streamed(recognizer.stream(), np.split(np.stack([integers] * 2, 1), [1, 2, 900])), expected)
    fast = soxr.resample(SPEECH, RATE, 44100)
    assert_same(streamed(recognizer.stream(44100), np.array_split(fast, 700)), recognizer.transcribe(fast, 44100))


def test_words_come_before_the_end_and_streams_keep_apart(recognizer_of):
    recognizer = recognizer_of("streaming", chunk_ms=120)
    forwards, backwards = recognizer.stream(), recognizer.stream()
    for one, other in zip(np.array_split(SPEECH, 9), np.array_split(SPEECH[::-1], 9), strict=True):
        partial = forwards.feed(one)
        backwards.feed(other)
    assert partial.text
    assert_same(forwards.finish(), recognizer.transcribe(SPEECH, RATE))
    assert_same(backwards.finish(), recognizer.transcribe(SPEECH[::-1], RATE))
    with pytest.raises(UserError, match="finished"):
        forwards.feed(SPEECH)
    assert recognizer.stream().finish().text == streamed(recognizer.stream(), [SPEECH[8000:9500]]).text == ""


def test_a_long_recording_is_not_cut_and_the_state_does_not_grow(recognizer_of):
    recognizer, sizes = recognizer_of("streaming", chunk_ms=120), set()
    stream, block = recognizer.stream(), SPEECH[: 16 * 1920]
    for _ in range(5):
        stream.feed(block)
        sizes.add(len(pickle.dumps([x.numpy() for x in tf.nest.flatten(stream._state)] + [stream._waiting])))
    whole = Recognizer(recognizer._engine, segment_seconds=60).transcribe(np.tile(block, 5), RATE)
    assert len(sizes) == 1
    assert_same(stream.finish(), whole)
    assert_same(recognizer.transcribe(np.tile(block, 5), RATE), whole)


def test_a_beam_streams_to_the_offline_result_and_never_takes_back_what_is_settled(recognizer_of):
    recognizer = recognizer_of("lstm", chunk_ms=120, nbest=3)
    stream, settled = recognizer.stream(), []
    for block in np.array_split(SPEECH, 15):
        assert stream.feed(block).text.startswith(stream.settled.text)
        settled.append(stream.settled.text)
    found, expected = stream.finish(), recognizer.transcribe(SPEECH, RATE)
    assert_same(found, expected)
    assert settled[-1] and all(found.text.startswith(text) for text in settled) and stream.settled == found
    assert [each.text for each in found.nbest] == [each.text for each in expected.nbest]
    assert found.nbest[-1].score == pytest.approx(expected.nbest[-1].score, abs=1e-3)


@pytest.mark.parametrize(("family", "options"), [("streaming", {}), ("lstm", {"nbest": 3})])
def test_hotwords_hold_for_one_call_or_stream_and_trace_nothing(recognizer_of, family, options, monkeypatch):
    recognizer, boost = recognizer_of(family, chunk_ms=120, **options), {"hotword_weight": 5}
    plain, other = recognizer.transcribe(SPEECH, RATE), recognizer.stream()
    with monkeypatch.context() as patched:
        patched.setattr(type(recognizer._engine.model.joiner), "project_encoder", None)  # Every trace calls it.
        boosted = recognizer.transcribe(SPEECH, RATE, hotwords=["Six"], **boost)
        assert "six" in boosted.text.split() and "six" not in plain.text.split()
        assert "one" in recognizer.transcribe(SPEECH, RATE, hotwords=["one", "nine three :1"], **boost).text
        stream = recognizer.stream(hotwords=["Six"], **boost)
        for block in np.array_split(SPEECH, 4):
            stream.feed(block)
            other.feed(block)
        assert_same(stream.finish(), boosted)
        assert_same(other.finish(), plain)
        assert recognizer.transcribe(SPEECH, RATE) == plain


def test_a_call_s_hotwords_replace_the_recognizer_s(recognizer_of):
    plain = recognizer_of("streaming", chunk_ms=120)
    loaded = recognizer_of("streaming", chunk_ms=120, beam=1, hotwords=("six",), hotword_weight=5)
    for given, same in [({}, ["six"]), ({"hotwords": ["one"]}, ["one"]), ({"hotwords": []}, [])]:
        assert loaded.transcribe(SPEECH, RATE, **given) == plain.transcribe(
            SPEECH, RATE, hotwords=same, hotword_weight=5
        )
    assert loaded.transcribe(SPEECH, RATE, hotword_weight=0) == plain.transcribe(SPEECH, RATE)
    with pytest.raises(UserError, match=r"hotwords\[1\]: the model cannot write"):
        plain.stream(hotwords=["six", "quay"])
    with pytest.raises(UserError, match="does nothing without"):
        plain.transcribe(SPEECH, RATE, hotword_weight=1)


def test_what_cannot_stream_says_so(recognizer_of):
    with pytest.raises(UserError, match=r"ConformerEncoder .* the whole utterance"):
        recognizer_of("conformer").stream()
    with pytest.raises(UserError, match=r"\[samples, channels\]"):
        recognizer_of("streaming", chunk_ms=120).stream().feed(np.zeros([2, 800]))
