import gzip
import uuid

import pytest

from rnnt.system import files

TEXT = '{"word": "été"}\r\n'


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "content",
    [TEXT.encode(), *(f"\ufeff{TEXT}".encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"))],
)
def test_text_is_the_same_however_it_is_stored(tmp_path, content, compress):
    for path in (str(tmp_path / "a"), f"ram://{uuid.uuid4().hex}"):
        files.write(path, compress(content))
        assert files.read_text(path) == TEXT
        assert files.read_json(path) == {"word": "été"}


@pytest.mark.parametrize(
    ("content", "error"),
    [(TEXT.encode("latin-1"), ValueError), (b'{"word"', ValueError), (gzip.compress(b"{}")[:-6], OSError)],
    ids=["encoding", "syntax", "compression"],
)
def test_a_damaged_file_raises_what_callers_catch(tmp_path, content, error):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(error):
        files.read_json(str(tmp_path / "a"))


@pytest.mark.parametrize(
    ("path", "message"), [("hf://a/b", "Download"), ("HTTP://127.0.0.1:1/a", "Download"), ("nothing://a", "nothing")]
)
def test_web_addresses_and_unknown_schemes_get_no_client(path, message, monkeypatch):
    if message == "Download":
        monkeypatch.setattr(files, "_store", lambda root: pytest.fail(f"asked for {root}"))
    with pytest.raises(OSError, match=message):
        files.read_bytes(path)
