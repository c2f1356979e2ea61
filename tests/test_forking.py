"""The forked processes that other tests run commands in. This file is also the module that they run here."""

import json
import os
import sys

import pytest

from tests import support

pytestmark = pytest.mark.slow


def test_a_fork_has_its_own_arguments_variables_folder_and_exit_code(tmp_path):
    printed, logged = support.run("tests.test_forking", 7, env={"COLOUR": "red"}, cwd=tmp_path, code=7)
    assert json.loads(printed)[:3] == ["red", str(tmp_path), str(support.ROOT)] and logged == "leaving\n"


def test_a_worker_is_in_a_network_namespace_of_its_own(worker):
    with worker(0, "tests.test_forking", 0) as process:
        namespace = json.loads(process.finish()[0])[-1]
    assert namespace != os.readlink("/proc/self/ns/net")


if __name__ == "__main__":
    network = os.readlink("/proc/self/ns/net") if sys.platform == "linux" else None
    print(json.dumps([os.getenv("COLOUR"), os.getcwd(), str(support.ROOT), network]))
    print("leaving", file=sys.stderr)
    sys.exit(int(sys.argv[1]))
