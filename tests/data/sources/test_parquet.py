import gc
import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

from rnnt import prepare
from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from tests.data.corpora import faults, make_clips, write_audio

CLIPS = make_clips()


def embedded(clip, path=None):
    soundfile.write(content := io.BytesIO(), clip.pcm, 16000, format="FLAC")
    return {"bytes": content.getvalue(), "path": path}


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=3)
    return path


def assert_holds_the_clips(corpus):
    assert [(utterance.id, utterance.text) for utterance in corpus] == [(clip.id, clip.text) for clip in CLIPS]
    for row in np.random.default_rng(0).permutation(len(CLIPS)):
        np.testing.assert_array_equal(read_utterance(corpus[row], 16000), CLIPS[row].pcm / 32768)


def test_a_hub_dataset_gives_its_clips_in_any_order_and_becomes_shards(tmp_path, capsys):
    rows = [
        {"file": "/home/author/x.flac", "audio": embedded(clip, f"{clip.id}.flac"), "sentence": clip.text, "votes": 2}
        for clip in CLIPS
    ]
    for number, part in enumerate((rows[:4], rows[4:])):
        save(tmp_path / f"hub/data/train-0000{number}-of-00002.parquet", part)
    (tmp_path / "hub/dataset_infos.json").write_text("{}")
    corpus, again = (
        load_corpus(tmp_path / "hub", columns=["votes"]),
        load_corpus(f"{tmp_path}/hub/data/*", columns=["votes"]),
    )
    assert corpus.fingerprint() == again.fingerprint() and corpus[0].extras == {"votes": 2}
    del again
    gc.collect()
    assert_holds_the_clips(corpus)
    assert prepare.main([f"--data={tmp_path}/hub", f"--output={tmp_path}/m.jsonl"]) == 2
    assert "--shards N" in capsys.readouterr().err
    assert prepare.main([f"--data={tmp_path}/hub", f"--output={tmp_path}/shards", "--shards=2"]) == 0
    assert_holds_the_clips(load_corpus(tmp_path / "shards"))


def test_rows_may_point_to_files(tmp_path):
    for clip in CLIPS:
        write_audio(tmp_path / f"{clip.id}.wav", clip.pcm)
    save(tmp_path / "metadata.parquet", [{"file_name": f"{clip.id}.wav", "text": clip.text} for clip in CLIPS])
    assert_holds_the_clips(load_corpus(tmp_path))


def test_any_column_of_files_is_the_audio_and_ids_are_distinct(tmp_path):
    rows = [
        {"speech": embedded(clip, name), "text": "x"}
        for clip, name in zip(CLIPS, ["a.flac", "a.flac", None], strict=False)
    ]
    assert list(load_corpus(save(tmp_path / "t.parquet", rows)).ids()) == ["a", "t-1", "t-2"]


def test_times_cut_a_segment_unless_the_clip_is_that_segment_already(tmp_path):
    seconds = CLIPS[0].duration
    rows = [
        {"audio": embedded(CLIPS[0]), "text": "x", "begin_time": a, "end_time": b}
        for a, b in [(90.0, 90 + seconds), (0.1, 0.2)]
    ]
    for corpus in (load_corpus(save(tmp_path / "t.parquet", rows)), load_corpus(rows)):
        assert [(utterance.offset, utterance.duration) for utterance in corpus] == [(None, seconds), (0.1, 0.1)]


def test_bad_rows_are_named(tmp_path):
    good = {"audio": embedded(CLIPS[0]), "text": "x"}
    rows = [good, good | {"text": None}, good | {"audio": None}, good | {"audio": {"bytes": b"junk", "path": None}}]
    found = faults(save(tmp_path / "t.parquet", rows))
    assert [origin for origin, _ in found] == [f"t.parquet, row {row}" for row in (1, 2, 3)]
    assert [kind for _, kind in found[:2]] == ["missing text", "missing audio"]


def test_what_is_not_one_whole_split_is_refused(tmp_path):
    rows = [{"audio": embedded(CLIPS[0]), "text": "x"}]
    path = save(tmp_path / "data/train-00000-of-00002.parquet", rows)
    with pytest.raises(UserError, match="holds 1 Parquet files of a split that has 2"):
        load_corpus(tmp_path)
    save(tmp_path / "data/other-00000-of-00001.parquet", rows)
    with pytest.raises(UserError, match=r"several splits.*data/other-\*.parquet, .*data/train-\*.parquet"):
        load_corpus(tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="truncated or damaged Parquet"):
        load_corpus(path)
    with pytest.raises(UserError, match=r"none of the columns \(audio, words\) is known to hold the text"):
        load_corpus(save(path, [{"audio": embedded(CLIPS[0]), "words": "x"}]))
