import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnt import prepare
from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from rnnt.data.sources.load import read_rows
from rnnt.errors import UserError
from tests.data import corpora
from tests.data.corpora import FORMATS, faults, make_clips, write_audio, write_jsonl, write_lines

every_format = pytest.mark.parametrize("write", FORMATS, ids=lambda write: write.__name__)

JSON = {corpora.nemo, corpora.json_array, corpora.lhotse_cuts, corpora.lhotse_pair, corpora.audiofolder_jsonl}
QUOTED = {corpora.audiofolder_csv, corpora.spreadsheet}
TRAPS = ['"', '""', "'", ",", ";", "|", "\t", "\n", "\r\n", " ", "\\", "#", "{", "[", "NA", "\u2028", "\x85", "\x0c"]


@every_format
def test_the_same_ten_clips_give_the_same_manifest(write, tmp_path, capsys):
    clips = make_clips()
    source = write(tmp_path, clips)
    assert prepare.main(["--data", str(source), "--output", "-"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    extras = {"sentence_id": "12ef", "up_votes": 2} if write is corpora.common_voice else {}
    assert [{key: row[key] for key in row.keys() - {"audio_filepath", "speaker"}} for row in rows] == [
        {"id": clip.id, "duration": clip.duration, "text": clip.text} | extras for clip in clips
    ]
    for utterance, clip in zip(load_corpus(source), clips, strict=True):
        np.testing.assert_array_equal(read_utterance(utterance, 16000), clip.pcm / 32768)


def awkward_texts(write):
    """Any text that the format can hold. Only JSON keeps white space at the ends, and only quoting keeps delimiters."""
    banned = "" if write in JSON | QUOTED else "\r\n\t|" if "ljspeech" in write.__name__ else "\r\n\t"
    letters = st.characters(exclude_categories=["Cs"], exclude_characters=banned + "\0\ufeff\x1a")
    pieces = st.sampled_from([trap for trap in TRAPS if not set(trap) & set(banned)]) | letters
    texts = st.lists(pieces, max_size=8).map("".join)
    return texts if write in JSON else texts.map(str.strip).filter(bool)


@every_format
@settings(max_examples=20)
@given(data=st.data())
def test_awkward_text_survives(write, tmp_path_factory, data):
    # The last row's bare quote shows that a table of tabs has no quoting.
    texts = [*data.draw(st.lists(awkward_texts(write), min_size=1, max_size=3)), '5" tall']
    source = write(tmp_path_factory.mktemp("corpus"), make_clips(texts))
    assert list(load_corpus(source).texts()) == texts


@pytest.mark.parametrize("write", [w for w in FORMATS if w is not corpora.plain_folder], ids=lambda w: w.__name__)
def test_gzip_changes_nothing(write, tmp_path):
    source = write(tmp_path, make_clips())
    expected = load_corpus(source).fingerprint()
    for path in [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix not in (".wav", ".flac")]:
        content = path.read_bytes()
        path.unlink()
        path.with_name(path.name.removesuffix(".gz") + ("" if path.suffix == ".gz" else ".gz")).write_bytes(
            gzip.decompress(content) if path.suffix == ".gz" else gzip.compress(content)
        )
    assert load_corpus(source if source.is_dir() else f"{str(source).removesuffix('.gz')}*").fingerprint() == expected


@pytest.mark.parametrize("write", [corpora.nemo, corpora.common_voice, corpora.ljspeech_two_columns])
def test_the_content_decides_and_not_the_name(write, tmp_path):
    source = write(tmp_path, make_clips()).rename(tmp_path / "list.dat")
    assert list(load_corpus(source).texts()) == corpora.TEXTS


@every_format
def test_a_missing_clip_is_never_dropped_in_silence(write, tmp_path, caplog):
    source = write(tmp_path, make_clips())
    next(path for path in tmp_path.rglob("7_8_004.*") if path.suffix in (".wav", ".flac")).unlink()
    if write is corpora.plain_folder:
        assert len(load_corpus(source)) == 9
        assert "7_8_004.lab" in caplog.text
    else:
        assert [kind for _, kind in faults(source)] == ["missing audio"]


@pytest.mark.parametrize(("write", "folder"), [(corpora.librispeech, "7/8"), (corpora.plain_folder, "a")])
def test_a_clip_without_a_transcript_is_a_problem(write, folder, tmp_path):
    source = write(tmp_path, make_clips())
    write_audio(tmp_path / folder / "stray.flac")
    assert faults(source) == [("stray.flac", "missing text")]


def test_a_folder_of_splits_is_not_merged(tmp_path):
    corpora.common_voice(tmp_path / "voice", make_clips())
    write_lines(tmp_path / "voice" / "test.tsv", ["path\tsentence"])
    with pytest.raises(UserError, match=r"several manifests \(test.tsv, train.tsv\)"):
        load_corpus(tmp_path / "voice")
    corpora.mls(tmp_path / "mls" / "train", make_clips())
    with pytest.raises(UserError, match=r"such as .*mls/train"):
        load_corpus(tmp_path / "mls")


def test_a_link_back_up_the_tree_is_followed_once(tmp_path):
    corpora.plain_folder(tmp_path, make_clips())
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert len(load_corpus(tmp_path)) == 10


def test_a_glob_of_clips_finds_their_transcripts(tmp_path):
    corpora.plain_folder(tmp_path, make_clips())
    assert list(load_corpus(f"{tmp_path}/*/*.wav").texts()) == corpora.TEXTS[::2]


def test_mls_opus_is_resampled(tmp_path):
    tone = 0.3 * np.sin(2 * np.pi * 440 * np.arange(48000) / 48000)
    write_audio(tmp_path / "audio/12/34/12_34_000001.opus", tone, 48000, format="OGG", subtype="OPUS")
    write_lines(tmp_path / "transcripts.txt", ["12_34_000001\tein ton"])
    (utterance,) = load_corpus(tmp_path)
    assert (utterance.speaker, utterance.duration) == ("12", 1.0)
    assert np.abs(np.fft.rfft(read_utterance(utterance, 16000))).argmax() == 440


def test_a_speaker_column_is_not_taken_for_ljspeech_text(tmp_path):
    write_audio(tmp_path / "a.wav")
    with pytest.raises(UserError, match="Add a header"):
        load_corpus(write_lines(tmp_path / "list.txt", ["a.wav|these are the words|12"]))
    (utterance,) = load_corpus(
        write_lines(tmp_path / "list.txt", ["path|text|speaker", "a.wav|these are the words|12"])
    )
    assert (utterance.text, utterance.speaker) == ("these are the words", "12")


def test_bad_json_rows_are_each_named(tmp_path):
    write_audio(tmp_path / "a.wav")
    lines = [
        '{"audio_filepath": "a.wav", "text": "cut',
        '{"audio_filepath": "a.wav", "text": ""}',
        '{"audio_filepath": "a.wav"}',
        "",
        '{"text": "x"}',
        '{"audio_filepath": "a.wav", "text": 7}',
        '{"audio_filepath": "a.wav", "text": "x", "duration": NaN}',
        '{"audio_filepath": "a.wav", "text": "x", "offset": -1}',
        '{"audio_filepath": "a.wav", "text": "x", "text": "y"}',
        '{"audio_filepath": "a.wav", "text": "\\ud800"}',
        "[1]",
    ]
    kinds = {1: "malformed row", 3: "missing text", 5: "missing audio"} | dict.fromkeys(range(6, 12), "malformed row")
    expected = [(f"m.jsonl, line {number}", kind) for number, kind in kinds.items()]
    assert faults(write_lines(tmp_path / "m.jsonl", lines)) == expected


@pytest.mark.parametrize("form", ["[\n{},\n{}\n]", "\n{}\n{}"], ids=["array", "as jq prints"])
def test_a_row_of_an_indented_document_is_named_by_its_line(tmp_path, form):
    write_audio(tmp_path / "a.wav")
    text = form.format(*(json.dumps({"path": name, "text": "x"}, indent=2) for name in ("a.wav", "gone.wav")))
    assert faults(write_lines(tmp_path / "m.json", [text])) == [("m.json, line 6", "missing audio")]
    with pytest.raises(UserError, match="line 7: this is not valid JSON"):
        load_corpus(write_lines(tmp_path / "m.json", [text.replace('"gone.wav"', "gone")]))


def test_a_cut_off_array_is_refused(tmp_path):
    source = corpora.json_array(tmp_path, make_clips())
    source.write_text(source.read_text().rstrip().removesuffix("]"))
    with pytest.raises(UserError, match="ends before its array"):
        load_corpus(source)


def test_a_manifest_with_a_recording_id_is_not_lhotse(tmp_path):
    write_audio(tmp_path / "a.wav")
    row = {"id": "x", "recording_id": "a", "audio_filepath": "a.wav", "text": "words"}
    assert load_corpus(write_jsonl(tmp_path / "m.jsonl", [row]))[0].text == "words"


@pytest.mark.parametrize("splits", [("train-clean-5", "test-clean"), ("a/TRAIN/dr1", "b/Dev")])
@pytest.mark.parametrize("write", [corpora.librispeech, corpora.plain_folder])
def test_a_root_with_several_splits_is_refused_with_the_choice(write, splits, tmp_path):
    for split in splits:
        write(tmp_path / split, make_clips(["one"]))
    with pytest.raises(UserError, match=f"several splits .*{splits[1]}.* such as {tmp_path}/{splits[0][:7]}"):
        load_corpus(tmp_path)
    assert len(load_corpus([tmp_path / split for split in splits])) == 2


def test_parts_of_one_split_are_one_corpus(tmp_path):
    for name in ("train-clean-100", "train-other-500/test", "contest"):
        corpora.librispeech(tmp_path / name, make_clips(["one"])).joinpath("test").mkdir(exist_ok=True)
    assert len(list(read_rows(str(tmp_path)))) == 3


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        (["# exported [today]", "[", '{"path": "a.wav", "text": "x"}', "]"], 1),
        (["[", '{"path": "a.wav", "text": "x"},', "  // gone", "]"], 3),
        (["// exported today", '{"path": "a.wav", "text": "x"}'], 1),
    ],
)
def test_a_comment_in_json_is_refused_with_its_line(tmp_path, rows, line):
    write_audio(tmp_path / "a.wav")
    with pytest.raises(UserError, match=f"line {line}: JSON has no comments"):
        load_corpus(write_lines(tmp_path / "list.dat", rows))


def test_a_transcript_that_starts_like_a_comment_is_text(tmp_path):
    write_audio(tmp_path / "a.wav")
    rows = ["[", '{"path": "a.wav", "text":', '"# x"}]']
    assert load_corpus(write_lines(tmp_path / "m.json", rows))[0].text == "# x"


def test_the_bad_lines_of_an_mls_folder_are_named(tmp_path):
    corpora.mls(tmp_path, make_clips(["one", "two"]))
    write_lines(tmp_path / "transcripts.txt", ["Title", "7_8_000 \tone", "7_8_001\ttwo\tchecked"])
    assert faults(tmp_path) == [(f"transcripts.txt, line {number}", "malformed row") for number in (1, 3)]
