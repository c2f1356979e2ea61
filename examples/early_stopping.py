"""Stops once the development loss no longer falls, and logs how far it lies above its best.

python examples/early_stopping.py
"""

import math

from rnnt import Runner
from rnnt.runners import EarlyStopping, Hook


class DistanceFromBest(Hook):
    """Adds the curve `custom/above_best` to TensorBoard and metrics.jsonl."""

    def __init__(self):
        self.best = math.inf

    def on_evaluation(self, runner, scores):
        loss = scores["eval"]["loss"]
        self.best = min(self.best, loss)
        runner.log({"above_best": loss - self.best})

    def on_end(self, runner):
        print(f"Ended at step {runner.step} of {runner.until}.")


def main(model_dir="runs/early_stopping", config="demo.gin", overrides=("EVAL_EVERY=50",)):
    # The loss picks the best checkpoint, and so it is also what EarlyStopping watches.
    hooks = [DistanceFromBest(), EarlyStopping(patience=2, min_delta=0.01)]
    runner = Runner.from_gin([config], ["Recipe.best_metric='loss'", *overrides], model_dir, hooks=hooks)
    runner.train()
    return runner


if __name__ == "__main__":
    main()
