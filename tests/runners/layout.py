"""Trains a few clipped updates on some layout: `python -m tests.runners.layout CONFIG FOLDER` as one worker."""

import sys
from unittest import mock

import numpy as np

from rnnt import Runner
from rnnt.data.loader import Loader
from rnnt.runners import LossScale
from tests.runners import faults  # noqa: F401

OVERRIDES = [
    "DROPOUT=0",
    "LEARNING_RATE=0.05",
    "Recipe.optimizer=@Sgd()",
    "Sgd.clip_norm=1.0",
    "Recipe.objective=@PoisonedObjective",
    "PoisonedObjective.first=4",
    "PoisonedObjective.last=4",
    "EVAL_EVERY=100",
    "ModelRecipe.batch_seconds=3",
]


def from_the_last_host(runner, update):
    """With several hosts, the chief has to be told."""
    runner.log({"host": runner.hosts.index})
    if runner.hosts.index == runner.hosts.count - 1 and runner.step in (2, 3):
        runner.save() if runner.step == 2 else runner.stop()


def train(config, folder, devices, *overrides):
    """Three updates with a loss scale of 1, then three with a large one, of which the second is poisoned."""
    runner = Runner.from_gin([config], [*OVERRIDES, *overrides], folder, devices, hooks=[from_the_last_host])
    trainer, found = runner.trainer, {}
    trainer.loss_scale = LossScale(1.0)
    for until in (3, 6):
        runner.train(6)
        assert runner.step == until
        found |= {f"{until}/gradient/{name}": value for name, value in trainer.gradients().items()}
        found |= {f"{until}/{name}": value for name, value in trainer.state().items()}
        trainer.loss_scale = LossScale(1024.0)
    return found | {f"eval/{name}": np.array(value) for name, value in runner.evaluate().items()}


def counting(function, *arguments):
    """Also returns how many examples were loaded."""
    with mock.patch.object(Loader, "_example", autospec=True, side_effect=Loader._example) as example:
        return function(*arguments), len(example.call_args_list)


if __name__ == "__main__":
    found, loaded = counting(train, *sys.argv[1:3], "auto")
    np.savez(sys.argv[3], **found)
    print(loaded)
