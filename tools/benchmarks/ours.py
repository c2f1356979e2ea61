"""This package on the workloads, one to a process, with relaxed shapes as in training."""

import json
import sys
import timeit
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rnnt.config.config import Config
from rnnt.config.registry import build
from rnnt.losses import ExactLoss, PrunedLoss
from rnnt.models import AdditiveJoiner
from rnnt.recipe import ModelRecipe, Recipe
from rnnt.runners import TrainRunner, make_strategy
from rnnt.runners.build import count_parameters
from rnnt.structs import Batch, Context, Padded
from tools.benchmarks import workloads
from tools.benchmarks.occupancy import count_cells

BLOCK_SIZES = (1024, 4096, 32768)

LOSS_WORKLOADS: dict[str, dict] = {
    "exact": {},
    "pruned": {},
    "tenfold": {"length": 1000, "count": 151},
    "long": {"length": 4088, "count": 302, "width": 640, "vocabulary": 37, "ragged": False},
}


class _Projected(AdditiveJoiner):
    """The workload's inputs are projections already."""

    def __init__(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        super().__init__(1, 1, vocabulary=kernel.shape[1], width=kernel.shape[0])
        self.to_logits.kernel.assign(kernel)
        self.to_logits.bias.assign(bias)

    def project_encoder(self, encoded: tf.Tensor) -> tf.Tensor:
        return encoded

    project_predictor = project_encoder  # type: ignore[assignment]


def sequential_steps(cells: int, kept: int, block_size: int) -> int:
    """Blocks of the forward and the backward pass."""
    return -(-cells // block_size) - (-kept // block_size)


def loss(name: str) -> None:
    inputs = workloads.loss_inputs(**LOSS_WORKLOADS[name])
    width, vocabulary = inputs.kernel.shape
    joiner = _Projected(inputs.kernel, inputs.bias)
    function = PrunedLoss(width, width, vocabulary, workloads.BAND, warmup_steps=0) if name == "pruned" else ExactLoss()
    weights = [weight.value for weight in joiner.to_logits.weights + function.weights]
    values = Padded(inputs.encoded, inputs.frames), inputs.predicted, Padded(inputs.labels, inputs.counts)
    tensors = tf.nest.map_structure(tf.constant, values)
    rows = tf.TensorSpec([None, None, width])

    @tf.function(input_signature=[Padded(rows, Batch.spec().keys), rows, Batch.spec().labels], autograph=False)
    def run(encoded: Padded, predicted: tf.Tensor, labels: Padded) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([encoded.values, predicted])
            losses, _ = function(encoded, predicted, labels, joiner, Context())
        return [losses, *tape.gradient(losses, [encoded.values, predicted, *weights])]

    def facts() -> dict[str, float]:
        cells, kept = count_cells(joiner, *tensors)
        if name == "pruned":
            rows = inputs.frames.sum() * (1 + workloads.BAND) + inputs.counts.sum()
            return {"flops": float(6 * (rows * width + cells) * vocabulary)}
        steps = {f"steps_at_{size}": sequential_steps(cells, kept, size) for size in BLOCK_SIZES if name == "exact"}
        return {"cells": cells, "kept": kept / cells, "flops": 2 * (cells + 3 * kept) * width * vocabulary, **steps}

    workloads.measure(lambda: lambda: run(*tensors), 1 if name == "long" else 5, facts)


def conformer_s(loss_name: str, parts: int = 1, precision: str = "float32") -> tuple[TrainRunner, list[Batch], int]:
    """The step workload's runner, its batch cut into `parts`, and its parameter count."""
    files = ["base.gin", "models/conformer_s.gin", f"losses/{loss_name}.gin"]
    settings = ["TRAIN_DATA=unused", "Recipe.optimizer=@Adam()", "Adam.learning_rate=1e-4", f"PRECISION={precision}"]
    with Config(files, settings).active():
        strategy, recipe, model_recipe = make_strategy("auto"), build(Recipe), build(ModelRecipe)
        with strategy.scope(), model_recipe.building():
            model = model_recipe.model(vocabulary=workloads.VOCABULARY)
            objective = recipe.objective(model=model)
    samples, lengths, labels, counts = workloads.step_inputs()
    batch = Batch(
        Padded(samples, lengths), Padded(labels, counts), np.ones(8, np.float32), np.arange(8, dtype=np.int32)
    )
    batches = [tf.nest.map_structure(lambda x, part=part: x[part::parts], batch) for part in range(parts)]
    return TrainRunner(objective, objective, recipe.optimizer, Batch.spec(), strategy), batches, count_parameters(model)


def step(loss_name: str, precision: str = "float32") -> Callable:
    runner, batches, parameters = conformer_s(loss_name, precision=precision)
    return lambda: [runner.update(batches).loss, parameters]


def step_flops(loss_name: str) -> float:
    """Three times the forward pass's matrix products as the paper's model defines them, without padding."""
    inputs = workloads.loss_inputs()
    frames, histories = inputs.frames.astype(float), inputs.counts + 1.0
    subsampling = frames * (2 * 40 * 9 * 144 + 20 * 9 * 144**2 + 20 * 144**2)
    blocks = 16 * frames * (23 * 144**2 + 32 * 144 + 3 * frames * 144)
    cells = frames * (histories if loss_name == "exact" else workloads.BAND)
    return float(6 * np.sum(subsampling + blocks + histories * 9 * 320**2 + cells * 320 * workloads.VOCABULARY))


def accumulation(loss_name: str) -> None:
    """Times both ways in turn, so that a busy moment slows both."""
    runner, batches, _ = conformer_s(loss_name, parts=4)
    ways = (lambda: runner.update(batches)), (lambda: [runner.update([batch]) for batch in batches])
    together, apart = np.array([[timeit.timeit(way, number=1) for way in ways] for _ in range(6)])[1:].T
    print(
        json.dumps({"calls": list(together), "apart_seconds": np.median(apart), "ratio": np.median(together / apart)})
    )


def matmul() -> None:
    left, right = tf.random.normal([2048, 2048]), tf.random.normal([2048, 2048])
    workloads.measure(lambda: lambda: [tf.matmul(left, right)[0, 0]], calls=15, facts=lambda: {"flops": 2 * 2048**3})


if __name__ == "__main__":
    case, name = sys.argv[1:3]
    if case == "loss":
        loss(name)
    elif case == "step":
        workloads.measure(lambda: step(name, *sys.argv[3:-1]), facts=lambda: {"flops": step_flops(name)})
    elif case == "accumulation":
        accumulation(name)
    else:
        matmul()
