"""A speaker-adversarial loss (Ganin et al. 2016), from the corpus's `speaker` column.

python examples/speaker_adversarial.py

A classifier learns to tell the speaker from the encoder's output. The encoder gets that gradient reversed, and so
learns to hide who speaks.
"""

import gin
import tensorflow as tf

from rnnt import Runner
from rnnt.models import Linear
from rnnt.module import Module


@gin.register
class SpeakerAdversary(Module):
    def __init__(self, model, classes, strength=0.1):
        super().__init__("adversary")
        self.classifier = Linear("classifier", model.encoder.width, len(classes["speaker"]))
        self.strength = strength

    def call(self, batch, encoded, context):
        frames = tf.cast(tf.maximum(encoded.lengths, 1), tf.float32)[:, None]
        mean = tf.reduce_sum(tf.cast(encoded.zeroed(), tf.float32), axis=1) / frames
        reversed_mean = tf.stop_gradient((1 + self.strength) * mean) - self.strength * mean
        logits = tf.cast(self.classifier(reversed_mean), tf.float32)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch.extras["speaker"], logits)
        return loss, {"speaker": loss}


def main(model_dir="runs/speaker_adversarial", config="demo.gin", overrides=(), until=None):
    bindings = ["Recipe.extra_columns=['speaker']", "TransducerObjective.auxiliary_losses=[@SpeakerAdversary]"]
    runner = Runner.from_gin([config], [*bindings, *overrides], model_dir)
    runner.train(until)
    return runner


if __name__ == "__main__":
    print(main().evaluate())
