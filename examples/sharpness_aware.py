"""Sharpness-aware minimisation (Foret et al. 2021): descend by the gradient at the worst weights nearby.

python examples/sharpness_aware.py

Only the first stage of the update changes. Accumulation, loss scaling, clipping and replicas work as before, and each
micro-batch climbs by its own gradient, which the paper calls m-sharpness.
"""

import gin
import tensorflow as tf

from rnnt import Runner
from rnnt.runners import TrainRunner


@gin.register
class SharpnessAware(TrainRunner):
    def __init__(self, *arguments, radius=0.05, **options):
        super().__init__(*arguments, **options)
        self.radius = radius

    def compute_gradients(self, batch, context):
        here = super().compute_gradients(batch, context)
        climb = tf.math.divide_no_nan(self.radius, tf.linalg.global_norm(list(here.gradients.values())))
        worst = {name: weight + climb * here.gradients[name] for name, weight in self.trainable_weights.items()}
        there = super().compute_gradients(batch, context, weights=worst)  # With the same dropout masks.
        terms = here.output.terms | {"sharpness": there.output.loss - here.output.loss}
        return here._replace(output=here.output._replace(terms=terms), gradients=there.gradients)


def main(model_dir="runs/sharpness_aware", config="demo.gin", overrides=(), until=None):
    runner = Runner.from_gin([config], ["Recipe.train_runner=@SharpnessAware", *overrides], model_dir)
    runner.train(until)
    return runner


if __name__ == "__main__":
    print(main().evaluate())
