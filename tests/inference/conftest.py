import functools
import io
import logging

import pytest

from rnnt import Recognizer
from tests.inference import runs


@pytest.fixture(scope="session")
def run_of(tmp_path_factory):
    """From a family's name to its run folder. Tests must not change it."""
    return functools.cache(lambda family: runs.write_run(tmp_path_factory.mktemp(family), runs.FAMILIES[family]))


@pytest.fixture(scope="session")
def recognizer_of(run_of):
    return functools.cache(lambda family, **options: Recognizer.load(run_of(family), **options))


@pytest.fixture
def call(capsys, monkeypatch):
    for name in ("handlers", "level", "propagate"):  # A command sets up logging for good.
        monkeypatch.setattr(logging.getLogger("rnnt"), name, getattr(logging.getLogger("rnnt"), name))

    def call(command, *arguments, stdin=b"", code=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        actual = command.main(list(map(str, arguments)))
        printed, logged = capsys.readouterr()
        assert actual == code, logged
        return printed, logged

    return call
