"""Whatever a file holds, reading it gives utterances that fit their audio, or a UserError."""

import contextlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from rnnt.inference import Transcript, Word, render
from tests.damage import damaged
from tests.data.corpora import write_audio, write_lines

EXAMPLES = int(os.environ.get("RNNT_TEST_EXAMPLES", 100))
RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
SUPERVISIONS = [{"id": "s", "start": 0.1, "duration": 0.5, "channel": 0, "text": "one"}]
SAMPLES = {
    "t.csv": [
        'path,start_ms,end_ms,text,weight\na.wav,100,500,"one, two",0.5\na.wav,500,900,three,2\n',
        "client_id\tpath\tsentence\tstart_sample\tlength_samples\ns\ta.wav\tone two\t1600\t800\n",
        "Title\nfile;from;to;channel;text\na.wav;0:00,1;0,9;0;one\n",
        "a|One 2|one two\n",
        "a.wav\t1.0\tone\n",
    ],
    "m.json": [
        '[{"path": "a.wav", "text": "one", "offset": 0.1, "duration": 0.5}]',
        json.dumps({"id": "c", "start": 0, "channel": [0], "recording": RECORDING, "supervisions": SUPERVISIONS}),
    ],
    "segments": ["u1 a 0.1 0.5\nu2 a 0.5 -1\n"],
    "wav.scp": ["a sox a.wav -t wav - remix 1 |\n", "a sph2pipe -f wav -c 1 a.wav |\n"],
    "a.txt": ["0.1\t0.5\tone\n0.5\t0.9\ttwo\n", "0 16000 one\n", "[00:00.100 --> 00:00.900] one\n"],
    "a.TextGrid": [render(Transcript.of([Word("one", 0.1, 0.5, 1)]), "textgrid")],
}


@pytest.fixture(scope="module", params=SAMPLES)
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_audio(folder / "a.wav")
    if request.param in ("segments", "wav.scp"):
        write_lines(folder / "text", ["u1 one", "u2 two"])
        write_lines(folder / "wav.scp", ["a a.wav"])
        write_lines(folder / "segments", SAMPLES["segments"])
    return folder / request.param


def read(path):
    return load_corpus(path.parent if path.suffix == ".txt" else path, skip_bad=True, columns=None)


def test_the_samples_are_good(path):
    for sample in SAMPLES[path.name]:
        path.write_text(sample)
        assert read(path)[0].text.startswith("one")


@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_any_bytes_give_utterances_or_a_user_error(path, data):
    path.write_bytes(data.draw(damaged(*SAMPLES[path.name])))
    with contextlib.suppress(UserError):
        assert all(0 <= (utterance.offset or 0) < 1 and utterance.duration > 0 for utterance in read(path))
