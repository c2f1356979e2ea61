"""LAMB (You et al. 2020): Adam's direction, scaled for each matrix to the size of that matrix.

python examples/lamb.py
"""

import gin
import tensorflow as tf

from rnnt import Runner
from rnnt.optimizers import Adam


@gin.register
class Lamb(Adam):
    """An update changes each matrix by the learning rate times its norm. Vectors may be zero, so they get Adam's."""

    def weight_direction(self, weight, value, gradient, slots, count):
        direction, slots = super().weight_direction(weight, value, gradient, slots, count)
        if len(weight.shape) > 1:
            direction *= tf.math.divide_no_nan(tf.norm(value), tf.norm(direction))
        return direction, slots


def main(model_dir="runs/lamb", config="demo.gin", overrides=(), until=None):
    bindings = ["Recipe.optimizer=@Lamb()", "Lamb.learning_rate=@CosineSchedule()", "Lamb.clip_norm=5.0"]
    runner = Runner.from_gin([config], [*bindings, *overrides], model_dir)
    runner.train(until)
    return runner


if __name__ == "__main__":
    print(main().evaluate())
