"""The number of replicas, micro-batches and hosts changes nothing but rounding."""

import numpy as np
import pytest

from rnnt import Runner
from rnnt.runs.checkpoints import Checkpoints
from tests import support
from tests.runners import layout

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, *layout.counting(layout.train, tiny, folder, "cpu")


def assert_same_training(folder, found, alone):
    reference, expected, _ = alone
    assert found.keys() == expected.keys()
    assert Checkpoints(f"{folder}/checkpoints").steps() == [2, 3, 6]
    assert [row["host"] for row in support.metrics(folder, "custom")] == [0] * 6
    for name, value in expected.items():
        np.testing.assert_allclose(
            found[name], value, rtol=1e-4, atol=1e-4 if "gradient" in name else 2e-6, err_msg=name
        )
    for row, expected_row in zip(support.metrics(folder), support.metrics(reference), strict=True):
        for key in ("step", "loss", "ctc", "grad_norm", "loss_scale", "skipped", "traces"):
            assert row[key] == (expected_row[key] and pytest.approx(expected_row[key], rel=1e-4))


def test_the_reference_clips_and_skips_the_poisoned_update(alone):
    rows = support.metrics(alone[0])
    assert [row["skipped"] for row in rows] == [0, 0, 0, 0, 1, 1]
    assert [row["loss_scale"] for row in rows] == [1, 1, 1, 1024, 1024, 512]
    assert all(row["grad_norm"] > 1 for row in rows if row["step"] != 5)
    assert alone[1]["eval/utterances"] == 5


@pytest.mark.parametrize("accumulation", [1, 3])
def test_two_replicas(tiny, tmp_path, alone, accumulation):
    assert_same_training(tmp_path, layout.train(tiny, tmp_path, "cpu:2", f"ACCUMULATION_STEPS={accumulation}"), alone)


def test_two_worker_processes_which_each_read_their_share(tiny, tmp_path, alone, worker):
    first, second = (worker(i, "tests.runners.layout", tiny, tmp_path / "run", tmp_path / f"{i}.npz") for i in (0, 1))
    with first, second:
        reads = [int(each.finish()[0]) for each in (first, second)]
    assert sum(reads) == alone[2] and min(reads) > alone[2] / 4
    support.assert_identical(dict(np.load(tmp_path / "0.npz")), dict(np.load(tmp_path / "1.npz")))
    assert_same_training(tmp_path / "run", dict(np.load(tmp_path / "0.npz")), alone)


def test_xla_on_static_shapes(tiny, tmp_path, alone):
    static = ["ModelRecipe.static_shapes=@StaticShapes()", "StaticShapes.count=2", "Recipe.jit_compile=True"]
    assert_same_training(tmp_path, layout.train(tiny, tmp_path, "cpu", *static), alone)


def test_a_run_saved_on_two_replicas_goes_on_with_one(tiny, tmp_path):
    overrides = [*layout.OVERRIDES, "ConformerEncoder.convolution_norm='batch'"]
    two = Runner.from_gin([tiny], overrides, tmp_path, "cpu:2")
    two.train(2)
    one = Runner.from_gin([tiny], overrides, tmp_path, "cpu")
    assert one.step == 2
    one.train(3)
    two.trainer.update(two.stepper.data.load(two.stepper.data.epoch(0)[2]))
    for name, value in two.trainer.state().items():
        np.testing.assert_allclose(one.trainer.state()[name], value, rtol=1e-4, atol=2e-6, err_msg=name)

    single = support.write_rows(tmp_path / "single.jsonl", support.demo_rows("dev", 1))
    two._checkpoints._known_steps = []
    two._checkpoints.resume()
    assert two.evaluate(single) == pytest.approx(one.evaluate(single), rel=1e-5)
