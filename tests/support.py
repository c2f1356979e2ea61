"""A tiny config, and ways to run the commands."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rnnt.runs.checkpoints import Checkpoints
from rnnt.system import files
from tests import tuning
from tests.forking import ForkedPython

ROOT = Path(__file__).parent.parent
DEMO = Path(files.resolve("rnnt://demo"))
DIGITS = str(ROOT / "tests/digits.gin")
COMMANDS = sorted(path.stem for path in ROOT.glob("rnnt/[a-z]*.py") if "\ndef main(" in path.read_text())
_READ_AT_START = re.compile("PYTHON|TF_(?!CONFIG)|KERAS_|MALLOC_|OMP_|OPENBLAS_|LD_|LC_|LANG|TZ")
TINY = """
include '{base}'
TRAIN_DATA = '{folder}/train.jsonl'
EVAL_DATA = '{folder}/dev.jsonl'
TRAIN_STEPS = 12
BATCH_SECONDS = 10
WARMUP_STEPS = 2
LOG_EVERY = 1
EVAL_EVERY = 6
CHECKPOINT_EVERY = 3
LogMel.bins = 16
ConformerEncoder.width = 16
ConformerEncoder.blocks = 1
ConformerEncoder.heads = 2
ConformerEncoder.kernel_size = 3
ConformerEncoder.convolution_norm = 'layer'
ConvSubsampling.stride = 4
ConvSubsampling.channels = 4
StatelessPredictor.width = 8
JOINT_WIDTH = 8
SpecAugment.frequency_width = 3
GreedySearch.max_symbols = 2
Recipe.examples = 0
"""


def read_rows(path):
    return [json.loads(line) for line in files.read_text(str(path)).splitlines()]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def demo_rows(name, count):
    rows = read_rows(DEMO / f"{name}.jsonl")[:count]
    return [row | {"audio_filepath": str(DEMO / row["audio_filepath"])} for row in rows]


def write_tiny_config(folder):
    write_rows(folder / "train.jsonl", demo_rows("train", 16))
    write_rows(folder / "dev.jsonl", demo_rows("dev", 5))
    (folder / "tiny.gin").write_text(TINY.format(base=DIGITS, folder=folder))
    return str(folder / "tiny.gin")


def metrics(folder, split="train"):
    return [row for row in read_rows(f"{folder}/metrics.jsonl") if row["split"] == split]


def last_state(folder):
    checkpoints = Checkpoints(f"{folder}/checkpoints")
    return checkpoints.read(checkpoints.steps()[-1])


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name)


class Process:
    """`python -m MODULE ...`, ended on leaving the block.

    By default it is a fork of a process that has imported TensorFlow, with the settings of `tests.tuning`.

    Args:
        env: More variables. One that Python or TensorFlow reads at its start needs a new interpreter, and gets one.
        prefix: A command that runs the new interpreter.
        fresh: A new interpreter with none of the tests' settings, as a user starts it. Its results can differ from
            this process's by rounding.
        namespaces_of: The id of a process whose user and network namespaces it runs in.
    """

    def __init__(self, module, *arguments, env=None, cwd=ROOT, prefix=(), fresh=False, namespaces_of=None):
        arguments, more = list(map(str, arguments)), env or {}
        inherited = tuning.USERS_ENVIRONMENT | {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]} if fresh else os.environ
        env = dict(inherited) | {"PYTHONPATH": str(ROOT)} | more
        if not (fresh or prefix or any(_READ_AT_START.match(name) for name in more)):
            self._child = ForkedPython(module, arguments, env, cwd, namespaces_of)
            return
        if namespaces_of:
            prefix = ["nsenter", f"--target={namespaces_of}", "--user", "--net", "--preserve-credentials", *prefix]
        command = [*prefix, sys.executable, "-m", module, *arguments]
        self._child = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=cwd, env=env
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.wait()

    def signal(self, number):
        self._child.send_signal(number)

    def wait_for(self, path):
        deadline = time.monotonic() + 300
        while not os.path.exists(path):
            assert self._child.poll() is None, self._child.communicate()[1]
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def finish(self, code=0):
        """Returns what it printed and what it logged."""
        printed, logged = self._child.communicate(timeout=300)
        assert self._child.returncode == code, logged
        return printed, logged


def run(module, *arguments, code=0, **options):
    with Process(module, *arguments, **options) as process:
        return process.finish(code)


LOOPBACK_UP = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
print("up", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def cluster():
    """Yields a function that starts worker 0 or 1 of a cluster on 127.0.0.1.

    TensorFlow's server listens on every interface, whatever address it is given. So the workers live in a network
    namespace of their own, in which loopback is the only one.
    """
    if not shutil.which("unshare"):
        pytest.skip("workers are only started inside a Linux network namespace")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"up\n":
            pytest.skip("this system allows no private network namespace for the workers")

        def start(index, module, *arguments, env=None, cwd=ROOT):
            workers, task = ["127.0.0.1:20001", "127.0.0.1:20002"], {"type": "worker", "index": index}
            config = json.dumps({"cluster": {"worker": workers}, "task": task})
            env = {"TF_CONFIG": config} | (env or {})
            return Process(module, *arguments, env=env, cwd=cwd, namespaces_of=holder.pid)

        yield start
