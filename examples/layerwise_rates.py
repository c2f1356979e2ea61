"""Layer-wise learning-rate decay (Howard and Ruder 2018): the nearer a layer is to the input, the less it moves.

python examples/layerwise_rates.py

For one factor on a whole part no code is needed: see `ByPart`.
"""

import re

import gin

from rnnt import Runner
from rnnt.optimizers import AdamW


@gin.register
class LayerwiseAdamW(AdamW):
    """AdamW whose rate is multiplied by `decay` for each step down from the joiner, block by block."""

    def __init__(self, learning_rate, decay=0.8):
        super().__init__(learning_rate, clip_norm=5.0)
        self.decay = decay

    def rules(self, weights):
        blocks = {w.name: int(m[1]) for w in weights if (m := re.match(r"encoder/blocks/(\d+)/", w.name))}
        rules, top = super().rules(weights), max(blocks.values()) + 1
        for weight in weights:
            if weight.within("encoder"):
                depth = top - blocks.get(weight.name, -1)  # The subsampling lies below block 0.
                rules[weight.name] = rules[weight.name]._replace(rate_factor=self.decay**depth)
        return rules


def main(model_dir="runs/layerwise_rates", config="demo.gin", overrides=(), until=None):
    bindings = ["Recipe.optimizer=@LayerwiseAdamW()", "LayerwiseAdamW.learning_rate=@CosineSchedule()"]
    runner = Runner.from_gin([config], [*bindings, *overrides], model_dir)
    runner.train(until)
    return runner


if __name__ == "__main__":
    print(main().evaluate())
