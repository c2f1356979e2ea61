import logging
import re

import pytest
from absl import flags as absl_flags

from rnnt.cli import command
from rnnt.errors import UserError


def run(*words, action=lambda flags: None):
    flags = command.parser("try", "Tries.")
    flags.add_argument("files", nargs="*")
    flags.add_argument("--text")
    command.add_override_flags(flags)
    command.add_devices_flag(flags)
    return command.run(flags, action, words)


def parse(*words):
    seen = []
    assert run(*words, action=seen.append) == 0
    return seen[0]


@pytest.fixture(autouse=True)
def _sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("rnnt")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    yield
    logger.setLevel(level)


def test_flag_files_nest_and_stand_where_they_are_named(tmp_path):
    (tmp_path / "inner").write_text("--gin_bindings=C=3\n--devices=cpu:2\n--text=two words # and no comment\n")
    (tmp_path / "outer").write_text(
        "# A comment.\n\n--gin.B = [1, 2]\n--flagfile=inner\n// More.\n--gin_param\nD=4\na.wav"
    )
    flags = parse("--gin.A=1", "--devices=gpu", "--flagfile", "outer", "b.wav", "--gin.E=5")
    assert flags.gin_param == ["A=1", "B = [1, 2]", "C=3", "D=4", "E=5"]
    assert (flags.devices, flags.text, flags.files) == ("cpu:2", "two words # and no comment", ["a.wav", "b.wav"])
    assert parse("--flagfile=inner", "--devices=cpu").devices == "cpu"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file or directory: 'flags'"),
        (b"--flagfile=inner", "No such file or directory: 'inner'"),
        (b"--devices cpu", "'--devices cpu'. Write each flag as --NAME=VALUE"),
        (b"  # Indented.", "do not indent a comment"),
        ("--devices=cpu".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_flag_file_gives_one_message(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "flags").write_bytes(content)
    assert run("--flagfile=flags") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rnnt try: --flagfile: ") and message in line


def test_flagfile_needs_a_file(capsys):
    assert run("--flagfile") == 2 and "names no file" in capsys.readouterr().err


def test_dashes_keep_their_meaning():
    assert parse("-").files == ["-"]
    assert parse("--text", "-very good").text == "-very good"
    after = ["-v", "--flagfile=a.wav", "--gin.wav", "--verbosity=1"]
    assert parse("--", *after).files == after


@pytest.mark.parametrize("word", ["-devices=cpu", "--dev=cpu", "--verbosity=loud"])
def test_an_unknown_or_malformed_flag_exits_with_2(word):
    with pytest.raises(SystemExit, match="2"):
        run(word)


def speak(flags):
    for level in ("debug", "info", "warning", "error"):
        getattr(logging.getLogger("rnnt.part"), level)(level)
    raise UserError("Wrong.")


@pytest.mark.parametrize(
    ("verbosity", "shown"), [(0, ["info", "warning", "error"]), (-1, ["warning", "error"]), (-2, ["error"]), (-9, [])]
)
def test_verbosity_chooses_the_messages_but_never_hides_a_failure(capsys, verbosity, shown):
    assert run("--verbosity", str(verbosity), action=speak) == 2
    assert capsys.readouterr().err.splitlines() == [*shown, "rnnt try: Wrong."]


def test_debugging_adds_the_place_and_the_traceback_for_that_call_alone(capsys):
    run("--verbosity=1", "--gin.A=1", action=speak)
    assert re.match(r"I\d{4} .* test_cli.py:\d+\] debug\n(?s:.*)Traceback(?s:.*)in speak", capsys.readouterr().err)
    run(action=speak)
    assert capsys.readouterr().err == "info\nwarning\nerror\nrnnt try: Wrong.\n"
    assert parse().gin_param == [] and not absl_flags.FLAGS["verbosity"].present
