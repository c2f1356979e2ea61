import os
import stat

import pytest

from rnnt.errors import UserError
from rnnt.system.outputs import Outputs, check_folder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.txt"


def write(path, content, command="lm", **options):
    Outputs(command, **options).write(str(path), content)


def test_a_command_replaces_its_own_output_and_leaves_nothing_beside_it(tmp_path):
    path = tmp_path / "new" / "out.txt"
    for content in ("one", "two", "three"):
        write(path, content)
    assert path.read_text() == "three" and os.listdir(path.parent) == ["out.txt"]


@pytest.mark.parametrize("earlier", [None, "lm", "prepare"])
def test_what_someone_else_wrote_or_edited_takes_the_flag(path, earlier):
    if earlier:
        write(path, "ours" if earlier == "lm" else "theirs", earlier)
    path.write_text("theirs")
    with pytest.raises(UserError, match=r"overwrite .*out\.txt.*--overwrite"):
        Outputs("lm").check(str(path))
    with pytest.raises(UserError, match="--overwrite"):
        write(path, "new")
    assert path.read_text() == "theirs"
    write(path, "new", overwrite=True)
    assert path.read_text() == "new"


@pytest.mark.parametrize("content", ["", "same"])
def test_a_file_without_a_receipt_is_taken_over_if_nothing_is_lost(path, content):
    path.write_text(content)
    write(path, "same")
    write(path, "next")
    assert path.read_text() == "next"


def test_json_is_known_by_its_keys_unless_it_was_edited(path):
    for foreign in ('{"id": 1, "errors": 0}\n{"id": 2}\n', "[1]\n", "text\n"):
        path.write_text(foreign)
        with pytest.raises(UserError):
            write(path, "new", json_keys=["id", "errors"])
    path.write_text('{"id": 1, "errors": 0}\n')
    write(path, '{"id": 1, "errors": 2}\n', json_keys=["id", "errors"])
    path.write_text('{"id": 1, "errors": 2, "note": "mumbles"}\n')
    with pytest.raises(UserError):
        write(path, "new", json_keys=["id", "errors"])


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_refused_under_any_name_though_the_command_wrote_it(path, tmp_path, link):
    write(path, "ours")
    link(path, tmp_path / "alias")
    with pytest.raises(UserError, match="one of its inputs"):
        write(path, "new", inputs=[None, str(tmp_path / "alias")])


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_written_through_and_permissions_stay(path, tmp_path, link):
    path.touch(0o600)
    link(path, alias := tmp_path / "alias")
    for content in ("one", "two"):
        write(alias, content)
    assert path.read_text() == "two" and alias.samefile(path) and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_link_to_nothing_gets_its_target(path, tmp_path):
    (tmp_path / "alias").symlink_to(path)
    write(tmp_path / "alias", "one")
    assert path.read_text() == "one"


def test_pipes_and_descriptors_are_written_to(path, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(fifo, "piped")
        assert reader.read() == "piped" and fifo.is_fifo()
    path.write_text("log ")
    with open(path, "a") as appended:
        write(f"/dev/fd/{appended.fileno()}", "more")
    assert path.read_text() == "log more"


def test_a_device_is_written_to():
    controller, terminal = os.openpty()
    write(os.ttyname(terminal), "shown")
    assert os.read(controller, 9) == b"shown"
    os.close(controller)
    os.close(terminal)


def test_a_dash_is_standard_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write("-", "one")
    assert capsys.readouterr().out == "one" and not os.listdir()


def test_a_failure_leaves_the_earlier_file(path):
    write(path, "whole")
    with pytest.raises(KeyboardInterrupt), Outputs("lm").open(str(path)) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_text() == "whole" and os.listdir(path.parent) == [path.name]


def test_an_unwritable_cache_loses_only_the_receipt(path, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    write(path, "one")
    write(path, "one")
    with pytest.raises(UserError, match="--overwrite"):
        write(path, "two")


def test_folders(path, tmp_path):
    path.touch()
    with pytest.raises(UserError, match="is a folder"):
        write(tmp_path, "one", overwrite=True)
    for wrong in ("-", str(path)):
        with pytest.raises(UserError, match="is no folder"):
            check_folder(wrong, is_ours=False, overwrite=True)
    with pytest.raises(UserError, match=r"such as out\.txt.*--overwrite"):
        check_folder(str(tmp_path), is_ours=False, overwrite=False)
    check_folder(str(tmp_path), is_ours=False, overwrite=True)
