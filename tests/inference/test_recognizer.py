import numpy as np
import pytest
import soundfile
import soxr

from rnnt import Recognizer
from rnnt.decoding.transcript import best_continuations
from rnnt.errors import UserError
from rnnt.inference import Alternative
from tests.inference.runs import CLIP, RATE, SPEECH, assert_same


def test_paths_bytes_and_arrays_give_one_transcript(recognizer_of, tmp_path):
    recognizer, integers = recognizer_of("conformer"), soundfile.read(CLIP, dtype="int16")[0]
    expected = recognizer.transcribe(CLIP)
    assert expected.text and recognizer.transcribe(CLIP.read_bytes()) == expected
    for array in (SPEECH.astype(float), integers, np.stack([integers] * 2), np.stack([integers] * 2, axis=1)):
        assert recognizer.transcribe(array, sample_rate=RATE) == expected
    soundfile.write(tmp_path / "fast.wav", fast := soxr.resample(SPEECH, RATE, 44100), 44100, "FLOAT")
    expected = recognizer.transcribe(soxr.resample(fast, 44100, RATE), RATE)
    assert recognizer.transcribe(fast, 44100) == recognizer.transcribe(tmp_path / "fast.wav") == expected
    with pytest.raises(UserError, match="sample_rate="):
        recognizer.transcribe(integers)


def test_no_sound_gives_no_text(recognizer_of, tmp_path):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), RATE)
    nothing = [tmp_path / "empty.wav", np.zeros(0), SPEECH[8000:8001], SPEECH[8000:9500], np.zeros(9 * RATE)]
    assert [result.text for result in recognizer_of("conformer").transcribe_many(nothing, RATE)] == [""] * 5


def test_a_batch_keeps_its_order_and_survives_bad_files(recognizer_of, tmp_path):
    recognizer = recognizer_of("conformer")
    (tmp_path / "cut.wav").write_bytes(CLIP.read_bytes()[:9000])
    good = [SPEECH[:9000], np.tile(SPEECH, 4), SPEECH, SPEECH[15000:]]
    first, missing, second, third, cut, fourth = recognizer.transcribe_many(
        [good[0], tmp_path / "missing.wav", good[1], good[2], tmp_path / "cut.wav", good[3]], RATE
    )
    assert "missing.wav does not exist" in str(missing) and "cut.wav is truncated" in str(cut)
    for result, audio in zip((first, second, third, fourth), good, strict=True):
        assert_same(result, recognizer.transcribe(audio, RATE))
    with pytest.raises(UserError, match="does not exist"):
        recognizer.transcribe(tmp_path / "missing.wav")


def test_a_beam_gives_times_and_the_n_best(recognizer_of):
    result = recognizer_of("conformer", nbest=3).transcribe(np.tile(SPEECH, 3), RATE)
    scores = [alternative.score for alternative in result.nbest]
    assert result.nbest[0].text == result.text and len({each.text for each in result.nbest}) == 3
    assert scores == sorted(scores, reverse=True) and scores[0] < 0
    starts = [word.start for word in result.words]
    assert starts == sorted(starts) and 4 < starts[-1] < 3 * len(SPEECH) / RATE
    assert not recognizer_of("conformer").transcribe(CLIP).nbest


def test_the_best_texts_of_two_segments_are_the_best_pairs():
    before, after = [Alternative("a", -1), Alternative("", -2)], [Alternative("", -1), Alternative("a", -4)]
    assert best_continuations(before, after, 3) == [Alternative("a", -2), Alternative("", -3), Alternative("a a", -5)]


def test_segments_suit_the_training_clips(recognizer_of):
    assert recognizer_of("conformer").segment_seconds == 4
    with pytest.raises(UserError, match="at least 1"):
        Recognizer(recognizer_of("conformer")._backend, segment_seconds=0)


def test_a_folder_that_is_no_run_says_so(tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        Recognizer.load(tmp_path)
