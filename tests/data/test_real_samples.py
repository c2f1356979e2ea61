"""Files that other people's tools wrote. They are looked for in the folder that RNNT_TEST_DATA names."""

import json

import numpy as np
import pytest
import soundfile

from rnnt.data.audio import read_audio, read_utterance
from rnnt.data.sources import load_corpus
from rnnt.data.sources.load import read_rows, scan_corpus
from tools import prepare_an4


def test_librispeech(real_data):
    corpus = load_corpus(real_data / "librispeech/train-clean-5")
    rows = map(json.loads, (real_data / "librispeech/train-clean-5.lengths.jsonl").read_text().splitlines())
    durations = {row["text"]: row["duration"] for row in rows}
    assert (len(corpus), len({utterance.speaker for utterance in corpus})) == (112, 28)
    np.testing.assert_allclose(corpus.durations, [durations[text] for text in corpus.texts()], atol=0.01)


def test_common_voice(real_data):
    path = real_data / "formats/common_voice/ru-5.1-dev.tsv"
    expected = [line.split("\t")[:3] for line in path.read_text("utf-8").splitlines()[1:]]
    assert [[row.speaker, row.audio.removeprefix("clips/"), row.text] for row in read_rows(str(path))] == expected


def test_lhotse_cuts(real_data):
    folder = real_data / "formats/lhotse"
    _, second = load_corpus(folder / "ami/cuts.json", audio_root=folder)
    whole, _ = soundfile.read(folder / "ami/ES2011a.Headset-0-40s-46s.wav")
    assert second.text == "YOU CAN CALL ME ABBIE"
    np.testing.assert_array_equal(read_utterance(second, 16000), whole[53760:69760])


@pytest.mark.parametrize("name", ["mini_librispeech", "mini_librispeech/lhotse"])
def test_commands_are_refused(real_data, name):
    corpus, problems = scan_corpus(real_data / "formats/lhotse" / name)
    assert not corpus
    assert {problem.kind for problem in problems} == {"unsupported audio"}


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("stereo.sph", 1), ("stereo.opus", 1), ("stereo.mp3", 1), ("common_voice_en_651325.mp3", 2.38)],
)
def test_codecs(real_data, name, seconds):
    assert len(read_audio(str(real_data / "formats/lhotse" / name), 16000)) / 16000 == pytest.approx(seconds, abs=0.01)


def test_an4_is_split_by_speaker(real_data, tmp_path):
    assert prepare_an4.main([str(real_data / "an4"), str(tmp_path)]) == 0
    splits = train, dev, test = [load_corpus(tmp_path / f"{name}.jsonl") for name in ("train", "dev", "test")]
    speakers = [{utterance.speaker for utterance in split} for split in splits]
    assert [len(names) for names in (*speakers, set.union(*speakers))] == [66, 8, 10, 84]
    assert {name[0] for name in speakers[1]} == {"f", "m"}
    assert (len(train) + len(dev), len(test), sum(len(text.split()) for text in test.texts())) == (948, 130, 773)
    assert train[0].text == "YES"
