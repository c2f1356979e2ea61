"""Components for configs to import: an objective that is cheap to trace, and some that plant faults."""

import os
import signal
import time

import gin
import tensorflow as tf

from rnnt.losses import TransducerObjective
from rnnt.module import Module, freeze_weight
from rnnt.structs import LossOutput


@gin.register
class TwoWeights(Module):
    """For tests of the loop rather than of the model, since it is traced ten times as fast as a transducer.

    It trains a scale and the joiner's bias. Its loss depends on each clip, its labels, its key and a random draw, so a
    run that resumes with any of those wrong ends with other weights.
    """

    def __init__(self, model):
        super().__init__("two_weights")
        self.model = model
        self.scale = self.parameter("scale", [], "ones")
        for weight in model.weights:
            if weight is not model.joiner.to_logits.bias:
                freeze_weight(weight)

    def call(self, batch, context):
        energy = tf.sqrt(tf.reduce_sum(tf.square(batch.audio.values), axis=1))
        log_probs = tf.nn.log_softmax(self.model.joiner.to_logits.bias)
        surprise = -tf.reduce_sum(batch.labels._replace(values=tf.gather(log_probs, batch.labels.values)).zeroed(), 1)
        target = tf.cast(batch.keys % 7, tf.float32) + tf.random.stateless_uniform([], context.next_key())
        return LossOutput(surprise + tf.square(self.scale * energy - target), batch.weights, {})


def poisoned(loss, when):
    """The same loss, whose gradient is infinite if `when`."""

    @tf.custom_gradient
    def poison(x):
        return tf.identity(x), lambda upstream: upstream * tf.where(when, float("inf"), 1.0)

    return poison(loss)


@gin.register
class PoisonedObjective(TransducerObjective):
    """Gives the last replica alone an infinite gradient in steps `first` to `last`."""

    def __init__(self, model, first=0, last=0):
        super().__init__(model, ctc_weight=0.3, augmentation=gin.get_configurable("SpecAugment")())
        self.first, self.last = first, last

    def call(self, batch, context):
        output, replica = super().call(batch, context), tf.distribute.get_replica_context()
        here = tf.equal(replica.replica_id_in_sync_group, replica.num_replicas_in_sync - 1)
        return output._replace(
            loss=poisoned(output.loss, here & (context.step >= self.first) & (context.step <= self.last))
        )


@gin.register
class SendSignal:
    """A hook that signals its own process after a step, if the variable SIGNAL names a signal."""

    def __init__(self, step):
        self.step = step

    def __call__(self, runner, update):
        if runner.step == self.step and "SIGNAL" in os.environ:
            os.kill(os.getpid(), signal.Signals[os.environ["SIGNAL"]])


@gin.register
class StuckDisk:
    def __call__(self, samples, sample_rate, rng):
        time.sleep(3600)
