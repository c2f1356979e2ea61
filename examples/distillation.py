"""Distillation from another run: the student's encoder frames learn to predict the teacher's (Romero et al. 2015).

make demo && python examples/distillation.py

The two may differ in front end, width and vocabulary, but must share the sample rate and the frame rate.
"""

import gin
import tensorflow as tf

from rnnt import Runner, load_model
from rnnt.models import Linear
from rnnt.module import Module
from rnnt.structs import Context


@gin.register
class EncoderDistillation(Module):
    def __init__(self, model, teacher_dir, weight=1.0):
        super().__init__("distillation")
        self.teacher, self.weight = load_model(teacher_dir), weight
        self.teacher.trainable = False
        if len({(each.frontend.sample_rate, each.frame_seconds) for each in (model, self.teacher)}) > 1:
            raise ValueError(f"{teacher_dir} has another sample rate or frame rate than the student.")
        self.projection = Linear("projection", model.encoder.width, self.teacher.encoder.width)

    def call(self, batch, encoded, context):
        target = tf.stop_gradient(self.teacher.encode(batch.audio, Context()).values)  # No dropout, no masks.
        error = tf.cast(self.projection(encoded.values), tf.float32) - tf.cast(target, tf.float32)
        loss = tf.reduce_sum(tf.reduce_mean(tf.square(encoded._replace(values=error).zeroed()), axis=2), axis=1)
        return self.weight * loss, {"distillation": loss}


def main(teacher="runs/demo", model_dir="runs/student", config="demo.gin", overrides=("ConformerEncoder.blocks=1",)):
    loss = "TransducerObjective.auxiliary_losses=[@EncoderDistillation]"
    runner = Runner.from_gin([config], [loss, f"EncoderDistillation.teacher_dir={teacher!r}", *overrides], model_dir)
    runner.train()
    return runner


if __name__ == "__main__":
    print(main().evaluate())
