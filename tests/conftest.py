# ruff: noqa: E402
from rnnt.system import process
from tests import tuning

tuning.before_importing_tensorflow()
process.set_defaults()  # As in the commands, whose results some tests compare bit for bit.

import gc
import os
import signal
from pathlib import Path

import hypothesis
import pytest
import tensorflow as tf

from tests import support

tuning.after_importing_tensorflow()

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")

# A script's background job, and so its children, would ignore the Ctrl-C that some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Logical devices cannot be added once TensorFlow has started.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


# TensorFlow's profiler serialises every XLA program that the process has compiled so far.
_PROFILING = ("test_gpu_counts.py", "test_gpu_costs.py", "test_accelerators.py")


def pytest_collection_modifyitems(config, items):
    """Runs the files that profile first. Parallel workers then get the slow files, so that short ones fill the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")} if hasattr(config, "workerinput") else ()
    items.sort(key=lambda item: (item.path.name not in _PROFILING, item.path not in slow))


@pytest.fixture(scope="module", autouse=True)
def _collect_garbage():
    """Frees a file's graphs, and spares later collections a visit to what the session keeps."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def worker():
    with support.cluster() as start:
        yield start


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a config that trains a very small model on 16 clips of the demo corpus."""
    return support.write_tiny_config(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def light(tiny):
    """The same config with an objective of two weights, for tests of hooks, resuming and signals."""
    path = Path(tiny).with_name("light.gin")
    path.write_text(f"include '{tiny}'\nimport tests.runners.faults\nRecipe.objective = @TwoWeights\n")
    return str(path)


def _finished(config, folder):
    from rnnt import Runner

    runner = Runner.from_gin([config], model_dir=folder / "run", devices="cpu")
    runner.train()
    return runner


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """A runner that has finished the tiny config. Tests must not change its folder."""
    return _finished(tiny, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def lightly_trained(light, tmp_path_factory):
    """Likewise for the light config."""
    return _finished(light, tmp_path_factory.mktemp("lightly_trained"))
