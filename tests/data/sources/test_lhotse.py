import numpy as np
import pytest

from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from tests.data.corpora import noise, write_audio, write_jsonl

SOURCES = [
    {"type": "file", "channels": [0], "source": "near.wav"},
    {"type": "file", "channels": [1, 2], "source": "far.wav"},
]
RECORDING = {"id": "r", "duration": 3.0, "sources": SOURCES}
SUPERVISION = {"id": "s", "recording_id": "r", "start": 0.25, "duration": 0.5, "text": "words", "speaker": "al"}
CUT = {"id": "c", "type": "MonoCut", "start": 1.0, "channel": 0, "recording": RECORDING, "supervisions": [SUPERVISION]}
PCM = noise(48000, channels=3)


@pytest.fixture
def folder(tmp_path):
    write_audio(tmp_path / "near.wav", PCM[:, 0])
    write_audio(tmp_path / "far.wav", PCM[:, 1:])
    return tmp_path


@pytest.mark.parametrize("channel", [0, 1, 2, [1, 2]])
def test_a_supervision_counts_from_its_cut_and_picks_its_channel(folder, channel):
    (utterance,) = load_corpus(write_jsonl(folder / "cuts.jsonl", [CUT | {"channel": channel}]))
    expected = PCM[20000:28000, np.atleast_1d(channel)].mean(axis=1) / 32768
    np.testing.assert_array_equal(read_utterance(utterance, 16000), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "MixedCut"}, "a MixedCut"),
        ({"recording": RECORDING | {"transforms": [{"name": "Speed"}]}}, r"transforms \(Speed\)"),
        ({"recording": RECORDING | {"sources": [SOURCES[0] | {"type": "command"}]}}, "type 'command'"),
        ({"recording": RECORDING | {"sources": [SOURCES[0] | {"type": "url"}]}}, "type 'url'"),
        ({"recording": RECORDING | {"sources": "near.wav"}}, "a list of objects"),
        ({"recording": None}, "no recording"),
        ({"channel": [0, 1]}, r"channels \[0, 1\]"),
        ({"supervisions": []}, "no supervision"),
        ({"supervisions": [SUPERVISION | {"text": None}]}, 'no "text"'),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(folder, change, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load_corpus(write_jsonl(folder / "cuts.jsonl", [CUT | change]))


def test_either_file_of_a_pair_finds_its_twin(folder):
    for split, text in [("train", "one"), ("dev", "two")]:
        write_jsonl(folder / f"x_recordings_{split}.jsonl.gz", [RECORDING | {"id": split}])
        write_jsonl(folder / f"x_supervisions_{split}.jsonl", [SUPERVISION | {"recording_id": split, "text": text}])
    assert load_corpus(folder / "x_recordings_dev.jsonl.gz")[0].text == "two"
    assert load_corpus(folder / "x_supervisions_train.jsonl")[0].text == "one"


def test_each_supervision_of_a_many_channel_cut_is_read_on_its_own_channel(folder):
    both = [SUPERVISION | {"id": f"s{channel}", "channel": channel} for channel in (1, 2)]
    cut = CUT | {"type": "MultiCut", "channel": [1, 2], "supervisions": both}
    for channel, utterance in zip((1, 2), load_corpus(write_jsonl(folder / "cuts.jsonl", [cut])), strict=True):
        np.testing.assert_array_equal(read_utterance(utterance, 16000), PCM[20000:28000, channel] / 32768)
    with pytest.raises(UserError, match=r"the supervision is on the channels \[1\], and its cut on \[0\]"):
        load_corpus(write_jsonl(folder / "cuts.jsonl", [CUT | {"supervisions": both}]))


@pytest.mark.parametrize("kind", ["cuts", "supervisions"])
def test_supervisions_that_overlap_are_reported_and_those_that_touch_are_not(folder, kind):
    spans = {"long": (0, 1), "touching": (0.95, 0.5), "first": (0.1, 0.3), "second": (0.5, 0.3), "last": (1.5, 0.4)}
    supervisions = [SUPERVISION | {"id": name, "start": a, "duration": b} for name, (a, b) in spans.items()]
    write_jsonl(folder / "recordings.jsonl", [RECORDING])
    path = write_jsonl(
        folder / f"{kind}.jsonl", [CUT | {"supervisions": supervisions}] if kind == "cuts" else supervisions
    )
    assert list(load_corpus(path, skip_bad=True).ids()) == ["touching", "last"]
    with pytest.raises(UserError, match="the segment overlaps 'long'"):
        load_corpus(path)
