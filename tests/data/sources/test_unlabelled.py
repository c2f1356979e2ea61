import pytest

from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from tests import support

CLIP = support.DEMO / "sample.wav"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", '{{"audio_filepath": "{clip}"}}'),
        ("rows.csv", "path\n{clip}"),
        ("rows.csv", "Speaker;Path\nann;{clip}"),
        ("rows.tsv", "My recordings\n\npath\tspeaker\n{clip}\tann"),
        ("rows.csv", "path,text\n{clip},"),
        ("wav.scp", "one {clip}"),
    ],
)
def test_a_corpus_without_transcripts_is_read_only_where_none_are_needed(tmp_path, name, content):
    (tmp_path / name).write_text(content.format(clip=CLIP) + "\n")
    (row,) = load_corpus(tmp_path / name, require_text=False)
    assert (row.audio_filepath, row.text, row.speaker) == (str(CLIP), "", "ann" if "ann" in content else None)
    with pytest.raises(UserError, match="text"):
        load_corpus(tmp_path / name)
