"""The compiled, distributed train step. It knows nothing of speech, flags or files."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rnnt.module import layers_within, named_weights
from rnnt.ops.compiling import compile_step
from rnnt.optimizers import Optimizer
from rnnt.runners.distribute import replicas
from rnnt.runners.distribute.packing import Packing, assign_locally
from rnnt.runners.loss_scale import LossScale
from rnnt.structs import Context, LossOutput

_MAX_TERMS = 29
_SUMS = _MAX_TERMS + 3  # Before the terms: votes to stop, the weight and the loss.
_INTEGER, _FLOAT = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float32)


@dataclasses.dataclass(frozen=True)
class Update:
    """What one update did, the same on every host.

    Attributes:
        applied: False if anything was not finite. Then nothing but the step and the loss scale has changed.
        weight: The sum of the examples' weights.
        loss: Their weighted mean, as are the `terms`.
        grad_norm: Before clipping.
        stop: Whether any host asked to stop.
    """

    applied: bool
    weight: float
    loss: float
    terms: dict[str, float]
    grad_norm: float
    learning_rate: float
    loss_scale: float
    stop: bool


class TrainRunner:
    """Accumulates, all-reduces, normalises, unscales, clips and applies, in that order.

    Each replica adds its micro-batches into one float32 vector: gradients, the changes that layers want to make to
    their statistics, and the sums to report. That vector is all-reduced once an update, and the host reads from it
    whether to apply it.

    Args:
        objective: From a batch and a `Context` to a `LossOutput`. It runs in replica context.
        model: The layer that holds every weight of the objective, built in `strategy`'s scope.
        batch_spec: A nest of `tf.TensorSpec` that every batch fits, with None for sizes that vary.
        loss_scale: For float16.
        average_decay: Keeps an exponential moving average of the trainable weights.
        jit_compile: Compiles the forward and backward pass with XLA, once for each shape.

    Attributes:
        step: Updates attempted.
        applied: Updates applied.
        traces: How often the train step was traced.
    """

    def __init__(
        self,
        objective: Callable[[Any, Context], LossOutput],
        model: keras.layers.Layer,
        optimizer: Optimizer,
        batch_spec: Any,
        strategy: tf.distribute.Strategy | None = None,
        loss_scale: LossScale | None = None,
        average_decay: float | None = None,
        seed: int = 0,
        jit_compile: bool = False,
    ) -> None:
        self.step = self.applied = self.traces = 0
        self.loss_scale = loss_scale
        self._objective, self._optimizer, self._seed, self._jit_compile = objective, optimizer, seed, jit_compile
        self._strategy = strategy or tf.distribute.get_strategy()
        self._average_decay = average_decay
        self._term_names: list[str] = []
        self._last_divisor = 1.0

        self._weights = named_weights(model)
        trainable = {id(weight) for weight in model.trainable_weights}
        no_statistics = trainable | _frozen(model)
        fixed = {name: w for name, w in self._weights.items() if id(w) not in no_statistics}
        self._trained = Packing({name: w for name, w in self._weights.items() if id(w) in trainable})
        self._statistics = Packing({name: w for name, w in fixed.items() if tf.as_dtype(w.dtype).is_floating})
        every_weight = {id(weight) for weight in self._weights.values()}
        self._keras_seeds = [variable for variable in model.variables if id(variable) not in every_weight]
        if not self._trained.size:
            raise ValueError(f"{model.name} has no trainable weights. Build it first, by calling it once.")

        with self._strategy.scope():
            self._slots = {name: _vector(self._trained.size) for name in optimizer.slots}
            self._average = _vector(self._trained.size) if average_decay else None
            self._sums = _vector(
                self._trained.size + self._statistics.size + _SUMS,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
        shards = (batch_spec,) * replicas.local_count(self._strategy)
        self._accumulate = compile_step(self._accumulate_step, shards, _INTEGER, _INTEGER, _FLOAT)
        self._reduce = compile_step(self._reduce_step, _FLOAT, _FLOAT)
        self._apply = compile_step(self._apply_step, _FLOAT, _FLOAT, _FLOAT)

    def update(self, batches: Sequence[Any], stop: bool = False) -> Update:
        """Makes one update from this host's `batches`: any whole number of them for each of its replicas."""
        self.accumulate(batches)
        return self.finish(stop)

    def accumulate(self, batches: Sequence[Any]) -> None:
        """The first half of `update`: the forward and backward passes, with no communication."""
        local = replicas.local_count(self._strategy)
        if not batches or len(batches) % local:
            raise ValueError(f"An update needs a multiple of {local} batches here, but got {len(batches)}.")
        for index, start in enumerate(range(0, len(batches), local)):
            self._accumulate(tuple(batches[start : start + local]), self.step, index, self._scale())

    def finish(self, stop: bool = False) -> Update:
        """The second half of `update`. Every host must call it; `stop` lets them agree on a last step."""
        scale, rate = self._scale(), float(self._optimizer.learning_rate(self.step))
        sums, norm, statistics_finite = (result.numpy() for result in self._reduce(scale, float(stop)))
        votes, weight, loss, *terms = sums.tolist()
        divisor = weight or math.nan  # An update of filler alone is skipped.
        finite = math.isfinite(norm) and math.isfinite(loss) and bool(statistics_finite)
        if finite:
            limit = self._optimizer.clip_norm
            clip = limit / float(norm) if limit and norm > limit else 1.0
            self._apply(clip / (weight * scale), rate, float(self.applied + 1))
        self.step, self.applied = self.step + 1, self.applied + finite
        if self.loss_scale and weight:
            self.loss_scale.adjust(finite)
        means = {name: total / divisor for name, total in zip(self._term_names, terms, strict=False)}
        self._last_divisor = divisor * scale
        return Update(finite, weight, loss / divisor, means, float(norm), rate, scale, votes > 0)

    def gradients(self) -> dict[str, np.ndarray]:
        """The last update's gradient of the mean loss, over all replicas and before clipping, by weight."""
        reduced = self._strategy.experimental_local_results(self._sums)[0].numpy()
        return self._trained.to_arrays(reduced[: self._trained.size] / self._last_divisor)

    def state(self) -> dict[str, np.ndarray]:
        """All that the next update depends on, by names that do not depend on the devices."""
        state = {f"weights/{name}": weight.numpy() for name, weight in self._weights.items()}
        for group, vector in self._vectors().items():
            state |= {f"{group}/{name}": part for name, part in self._trained.to_arrays(vector.numpy()).items()}
        state |= {"counters/step": np.array(self.step), "counters/applied": np.array(self.applied)}
        if self.loss_scale:
            state["counters/loss_scale"] = np.array([self.loss_scale.value, self.loss_scale.finite_run], np.float64)
        return state

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes back a `state`. A loss scale or an average that it lacks starts afresh."""
        for name, weight in self._weights.items():
            weight.assign(state[f"weights/{name}"])
        for group, vector in self._vectors().items():
            source = "weights" if group == "average" and f"average/{self._trained.names[0]}" not in state else group
            vector.assign(self._trained.from_arrays({name: state[f"{source}/{name}"] for name in self._trained.names}))
        self.step, self.applied = int(state["counters/step"]), int(state["counters/applied"])
        if self.loss_scale and "counters/loss_scale" in state:
            value, finite_run = state["counters/loss_scale"].tolist()
            self.loss_scale.value, self.loss_scale.finite_run = value, int(finite_run)

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within it the model holds the moving average, if one is kept."""
        if self._average is None or not self.applied:
            yield
            return
        current = [variable.numpy() for variable in self._trained.variables]
        try:
            self._assign(list(self._trained.to_arrays(self._average.numpy()).values()))
            yield
        finally:
            self._assign(current)

    def _assign(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self._trained.variables, values, strict=True):
            variable.assign(value)

    def _vectors(self) -> dict[str, tf.Variable]:
        vectors = {f"optimizer/{name}": slot for name, slot in self._slots.items()}
        return vectors if self._average is None else vectors | {"average": self._average}

    def _scale(self) -> float:
        return float(self.loss_scale.value) if self.loss_scale else 1.0

    def _accumulate_step(self, shards: tuple, step: tf.Tensor, index: tf.Tensor, scale: tf.Tensor) -> None:
        def on_replica(batch: Any, step: tf.Tensor, index: tf.Tensor, scale: tf.Tensor) -> None:
            replica = tf.distribute.get_replica_context()
            shard = index * replica.num_replicas_in_sync + tf.cast(replica.replica_id_in_sync_group, tf.int32)
            compute = tf.function(self._pass, jit_compile=True, autograph=False) if self._jit_compile else self._pass
            sums = compute(batch, step, shard, scale)
            assign_locally(self._sums, tf.cond(index > 0, lambda: self._sums + sums, lambda: sums))

        self.traces += 1
        replicas.run(self._strategy, on_replica, step, index, scale, each=shards)

    def _pass(self, batch: Any, step: tf.Tensor, shard: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """One micro-batch's share of the vector."""
        context = Context(training=True, step=step, seed=self._seed, shard=shard)._counting_keys()
        # In this scope layers only propose new statistics, and Keras's own random layers draw from our keys.
        seeds = [(seed, tf.cast(context.next_key(), seed.dtype)) for seed in self._keras_seeds]
        with tf.GradientTape() as tape, keras.StatelessScope(seeds, initialize_variables=False) as scope:
            output = self._objective(batch, context)
            loss = _weighted_sum(output.loss, output.weights)
        gradients = tape.gradient(loss, [variable.value for variable in self._trained.variables], scale)

        weight = tf.reduce_sum(tf.cast(output.weights, tf.float32))
        proposals = [(scope.get_current_value(variable), variable) for variable in self._statistics.variables]
        changes = [None if new is None else tf.math.multiply_no_nan(new - old.value, weight) for new, old in proposals]
        self._term_names = list(output.terms)
        if len(output.terms) > _MAX_TERMS:
            raise ValueError(f"An objective may report {_MAX_TERMS} terms, but this one has {len(output.terms)}.")
        terms = [_weighted_sum(term, output.weights) for term in output.terms.values()]
        report = tf.pad(tf.stack([weight, loss, *terms]), [[1, _MAX_TERMS - len(terms)]])
        return tf.concat([*self._trained.flatten(gradients), *self._statistics.flatten(changes), report], axis=0)

    def _reduce_step(self, scale: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def on_replica(scale: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, ...]:
            vector = self._sums.read_value()
            if self._strategy.num_replicas_in_sync > 1:
                vector = tf.tensor_scatter_nd_add(vector, [[vector.shape[0] - _SUMS]], [stop])
                vector = tf.distribute.get_replica_context().all_reduce("SUM", vector)
                assign_locally(self._sums, vector)
                stop = 0.0
            sums = vector[-_SUMS:] + stop * tf.one_hot(0, _SUMS)
            norm = tf.sqrt(2 * tf.nn.l2_loss(vector[: self._trained.size])) / (sums[1] * scale)
            return sums, norm, tf.reduce_all(tf.math.is_finite(vector[self._trained.size : -_SUMS]))

        return replicas.run(self._strategy, on_replica, scale, stop)[0]

    def _apply_step(self, factor: tf.Tensor, rate: tf.Tensor, count: tf.Tensor) -> None:
        def on_replica(factor: tf.Tensor, rate: tf.Tensor, count: tf.Tensor) -> None:
            vector = self._sums.read_value()
            descend = tf.function(self._descend, jit_compile=True, autograph=False)  # One shape: compiled once.
            self._trained.write(descend(self._trained.read(), vector, factor, rate, count))
            self._statistics.write(self._statistics.read() + vector[self._trained.size : -_SUMS] / vector[1 - _SUMS])

        replicas.run(self._strategy, on_replica, factor, rate, count)

    def _descend(
        self, weights: tf.Tensor, vector: tf.Tensor, factor: tf.Tensor, rate: tf.Tensor, count: tf.Tensor
    ) -> tf.Tensor:
        slots = list(self._slots.values())
        gradient = vector[: self._trained.size] * factor
        direction, new_slots = self._optimizer.direction(gradient, [slot.read_value() for slot in slots], count)
        for slot, value in zip(slots, new_slots, strict=True):
            assign_locally(slot, value)
        if self._optimizer.weight_decay:
            decays = tf.range(self._trained.size) < self._trained.matrix_size
            direction += tf.where(decays, self._optimizer.weight_decay * weights, 0.0)
        weights -= rate * direction
        if self._average is not None:
            # Early on the average forgets faster, so that the initial weights leave no trace in it.
            decay = tf.minimum(self._average_decay, (count - 1) / (count + 9))
            assign_locally(self._average, weights + decay * (self._average.read_value() - weights))
        return weights


def _frozen(model: keras.layers.Layer) -> set[int]:
    """The ids of the weights of layers that are frozen throughout. They never change, so they need no all-reduce."""
    frozen = (layer for layer in layers_within(model) if not any(part.trainable for part in layers_within(layer)))
    return {id(weight) for layer in frozen for weight in layer.weights}


def _vector(size: int, **distribution: Any) -> tf.Variable:
    return tf.Variable(lambda: tf.zeros([size]), trainable=False, **distribution)


def _weighted_sum(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.math.multiply_no_nan(tf.cast(values, tf.float32), tf.cast(weights, tf.float32)))
