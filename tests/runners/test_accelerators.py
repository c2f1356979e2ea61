"""The update that an accelerator gets from each kind of shipped recipe, at a tiny depth and width."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from rnnt import Runner
from rnnt.models import attention
from rnnt.runners import TrainRunner
from rnnt.runners.strategy import run_on_replicas
from rnnt.structs import Batch
from tests import support
from tests.pretrained.models import FIXTURES
from tools.gpu_counts import kernels
from tools.gpu_counts.counting import GPU, count, simulated_gpu

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not kernels.has_gpu_kernels(), reason="this TensorFlow registers no GPU kernels"),
]

COMMON = ["EVAL_DATA=None", "BATCH_SECONDS=6", "BatchPlan.speeds=(1.0,)", "LEARNING_RATE=0.0", "DROPOUT=0.0"]
SMALL = ["VOCAB_SIZE=32", "JOINT_WIDTH=8", "ExactLoss.block_size=64"]


def sizes(component, **values):
    return [f"{component}.{name}={value!r}" for name, value in values.items()]


KINDS = {
    "conformer": (
        ["librispeech.gin"],
        *(SMALL[:2], sizes("ConformerEncoder", width=8, heads=2, blocks=1), sizes("ConvSubsampling", channels=4)),
        sizes("LstmPredictor", units=8),
    ),
    "streaming": (
        ["an4_streaming.gin", "losses/fast_emit.gin"],
        *(SMALL, sizes("StreamingConformerEncoder", width=8, heads=2, blocks=1), sizes("ConvSubsampling", channels=4)),
        ["Recipe.splicing=None", "DROPOUT=0.1", "AdditiveJoiner.dropout=0.1", "PRECISION='mixed_bfloat16'"],
    ),
    "lstm": (
        ["librispeech_lstm.gin", "losses/hat.gin", "losses/exact.gin", "losses/delay_penalty.gin"],
        *(SMALL, sizes("LstmEncoder", units=8, projection=4, layers=2, reduce_after=1)),
        *(
            sizes("LstmPredictor", units=8, projection=4, layers=1),
            ["PRECISION='mixed_float16'", "Recipe.loss_scale=1"],
        ),
    ),
    "contextnet": (
        ["librispeech_contextnet.gin", "losses/exact.gin"],
        *(SMALL, sizes("ContextNetEncoder", stages=[(16, 1, 2)], layers=1, channels=16)),
        sizes("LstmPredictor", units=8),
    ),
    "parakeet": (
        ["finetune.gin"],
        [f"INIT_FROM='{FIXTURES / 'tdt'}'", "ADAPTER_RANK=2", "TRAIN_STEPS=2", "Recipe.held_out=0.0"],
        ["Recipe.recompute=True", "FineTuning.frozen_dtype='bfloat16'", "FineTuning.extend_vocabulary=True"],
    ),
}


def build(kind, folder, device):
    gin_files, *groups = KINDS[kind]
    with (
        mock.patch("rnnt.runners.build.make_strategy", return_value=tf.distribute.OneDeviceStrategy(device)),
        mock.patch.object(attention, "_SHIFT_FROM_WIDTH", 1 if kind == "parakeet" else 512),  # As at its real width.
    ):
        overrides = [binding for group in (COMMON, *groups) for binding in group]
        return Runner.from_gin(gin_files, overrides, folder, train_data=support.demo_rows("train", 2))


@pytest.fixture(scope="module", params=KINDS)
def on_gpu(request, tmp_path_factory):
    """The kind, a runner that has made two updates which changed no weight, their batch, and the second's counts."""
    with simulated_gpu():
        runner = build(request.param, tmp_path_factory.mktemp("run"), GPU)
        batch = tf.nest.map_structure(np.asarray, runner.next_batch())
        return request.param, runner, batch, count(lambda: runner.trainer.update([batch]))


def distance(trainer, reference):
    found, expected = (np.concatenate([*map(np.ravel, each.gradients().values())]) for each in (trainer, reference))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_every_op_has_a_gpu_kernel_and_no_layer_or_loop_waits(on_gpu):
    kind, *_, counts = on_gpu
    assert not counts.no_kernel
    assert not [source for source in counts.waits if "/block" in source or "while" in source or "lstm" in source]
    assert counts.waits.total() <= 25
    assert kind != "conformer" or counts.launches.total() <= 900


def test_the_whole_update_compiles_under_xla_as_on_a_tpu(on_gpu):
    def compiling(strategy, function, *shared, **each):
        compiled = tf.function(function, jit_compile=True, autograph=False)
        return run(strategy, lambda *inputs: compiled(*inputs), *shared, **each)

    (kind, runner, batch, _), run = on_gpu, run_on_replicas
    with simulated_gpu(), mock.patch("rnnt.runners.train_runner.run_on_replicas", compiling):
        strategy = tf.distribute.OneDeviceStrategy(GPU)
        trainer = TrainRunner(runner.objective, runner.objective, runner.recipe.optimizer, Batch.spec(), strategy)
        trainer.step = 1
        assert trainer.update([batch]).applied
    if kind != "streaming":  # XLA draws other dropout masks.
        assert distance(trainer, runner.trainer) < (0.05 if kind == "lstm" else 1e-3)  # That one is in float16.


@pytest.mark.parametrize("on_gpu", ["conformer"], indirect=True)
def test_a_gpus_graph_has_the_gradient_of_a_cpus(on_gpu, tmp_path):
    kind, runner, batch, _ = on_gpu
    trainer = build(kind, tmp_path, "CPU:0").trainer
    trainer.step = 1
    trainer.update([batch])
    assert distance(trainer, runner.trainer) < 1e-3
