"""Muon (Jordan et al. 2024): momentum, orthogonalised, for the encoder's matrices, and AdamW for the rest.

python examples/muon.py
"""

import gin
import tensorflow as tf

from rnnt import Runner
from rnnt.optimizers import Optimizer


@gin.register
class Muon(Optimizer):
    """Its update is scaled to about the size of AdamW's (Liu et al. 2025), so that both share a learning rate."""

    slots = ("momentum",)

    def __init__(self, others, momentum=0.95):
        super().__init__(others.learning_rate, others.clip_norm)
        self.others, self.momentum, self.weight_decay = others, momentum, others.weight_decay

    def rules(self, weights):
        mine = [w for w in weights if w.within("encoder/blocks") and len(w.shape) == 2 and "depthwise" not in w.name]
        return super().rules(mine) | self.others.rules([w for w in weights if w not in mine])

    def weight_direction(self, weight, value, gradient, slots, count):
        velocity = self.momentum * slots[0] + gradient
        x = tf.math.l2_normalize(gradient + self.momentum * velocity)
        for _ in range(5):  # Newton-Schulz steps, which drive every singular value towards 1.
            square = tf.matmul(x, x, transpose_b=True)
            x = 3.4445 * x + (-4.7750 * square + 2.0315 * square @ square) @ x
        return 0.2 * max(weight.shape) ** 0.5 * x, [velocity]


def main(model_dir="runs/muon", config="demo.gin", overrides=(), until=None):
    runner = Runner.from_gin([config], ["Recipe.optimizer=@Muon()", "Muon.others=@AdamW()", *overrides], model_dir)
    runner.train(until)
    return runner


if __name__ == "__main__":
    print(main().evaluate())
