"""Gradients as one flat vector, their all-reduce in buckets, and the dynamic loss scale."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rnnt.ops.devices import replica_sum

_BUCKET_NUMBERS = 1 << 22  # 16 MiB: enough that an all-reduce's time is not its latency.


class Packing:
    """The layout of named variables in one flat vector, in the order given.

    Attributes:
        variables: By name.
        spans: Where each lies in the vector, by name.
        size: The length of the vector.
    """

    def __init__(self, variables: Mapping[str, keras.Variable]) -> None:
        self.variables = dict(variables)
        self._sizes = [math.prod(variable.shape) for variable in variables.values()]
        bounds = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        self.spans = {name: slice(*span) for name, span in zip(variables, bounds, strict=True)}
        self.size = sum(self._sizes)

    def pack(self, tensors: Mapping[str, tf.Tensor | tf.IndexedSlices | None]) -> tf.Tensor:
        """Returns the [size] float32 vector of one tensor for each variable. None stands for zeros."""
        if isinstance(tensors, Packed) and tensors.packing is self:
            return tensors.vector if tensors.factor is None else tensors.vector * tensors.factor
        self.check(tensors)
        parts = [tf.zeros([0])]
        for name, size in zip(self.variables, self._sizes, strict=True):
            tensor = tensors[name]
            dense = tf.zeros([size]) if tensor is None else tf.cast(tf.convert_to_tensor(tensor), tf.float32)
            parts.append(dense if dense.shape == [size] else tf.reshape(dense, [size]))
        return tf.concat(parts, axis=0)

    def check(self, tensors: Mapping[str, object]) -> None:
        """Raises a `ValueError` unless there is one tensor for each variable."""
        if wrong := tensors.keys() ^ self.variables.keys():
            raise ValueError(f"Expected one tensor for each trainable weight, but {min(wrong)} is missing or unknown.")

    def divided(self, numbers: int) -> list["Packing"]:
        """Splits into consecutive packings. Each ends with the variable that brings its size to `numbers` or more."""
        parts: list[dict[str, keras.Variable]] = []
        start = 0
        for name, span in self.spans.items():
            if not parts or span.start - start >= numbers:
                parts.append({})
                start = span.start
            parts[-1][name] = self.variables[name]
        return [Packing(variables) for variables in parts]

    def read(self) -> tf.Tensor:
        """Returns the variables' values as a vector."""
        return self.pack({name: variable.value for name, variable in self.variables.items()})

    def write(self, vector: tf.Tensor) -> None:
        """In replica context, sets this replica's copy of each variable from a vector."""
        parts = tf.split(vector, self._sizes) if self._sizes else []
        for variable, part in zip(self.variables.values(), parts, strict=True):
            assign_locally(variable.value, tf.cast(tf.reshape(part, variable.shape), variable.dtype))

    def to_arrays(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        return {name: vector[span].reshape(self.variables[name].shape) for name, span in self.spans.items()}

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[name].ravel() for name in self.variables])


class Packed(Mapping[str, tf.Tensor]):
    """A vector, times a factor, that reads as a tensor for each variable. Only those that are read get cut out."""

    def __init__(self, packing: Packing, vector: tf.Tensor, factor: tf.Tensor | None = None) -> None:
        self.packing = packing
        self.vector = vector
        self.factor = factor

    def __getitem__(self, name: str) -> tf.Tensor:
        part = tf.reshape(self.vector[self.packing.spans[name]], self.packing.variables[name].shape)
        return part if self.factor is None else part * self.factor

    def __iter__(self) -> Iterator[str]:
        return iter(self.packing.variables)

    def __len__(self) -> int:
        return len(self.packing.variables)


def zero_variable(shape: Any, **distribution: Any) -> tf.Variable:
    """A float32 variable that training does not differentiate. Make it in the strategy's scope."""
    return tf.Variable(lambda: tf.zeros(shape), trainable=False, **distribution)


def assign_locally(variable: tf.Variable, value: tf.Tensor) -> None:
    """A mirrored variable's own `assign` would aggregate again a value on which the replicas already agree."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


class Buckets:
    """All-reduces a packed gradient in buckets of whole variables.

    Args:
        packing: Of the gradient.
        forward_order: The variables' names, about in the order in which a forward pass uses them.
    """

    def __init__(self, packing: Packing, forward_order: Iterable[str]) -> None:
        self._packing = packing
        self._parts = packing.divided(_BUCKET_NUMBERS)
        places = {name: place for place, name in enumerate(forward_order)}
        # NCCL runs all-reduces in the order of tracing, so none may stand before one that is ready sooner.
        self._order = sorted(self._parts, key=lambda part: -min(places[name] for name in part.variables))

    def all_reduce(self, gradients: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """In replica context, returns the packed sum of each variable's gradient over all replicas."""
        if tf.distribute.get_replica_context().num_replicas_in_sync == 1:
            return self._packing.pack(gradients)
        if isinstance(gradients, Packed):
            vectors = tf.split(self._packing.pack(gradients), [part.size for part in self._parts])
        else:
            self._packing.check(gradients)
            vectors = [part.pack({name: gradients[name] for name in part.variables}) for part in self._parts]
        own = dict(zip(self._parts, vectors, strict=True))
        sums = {part: replica_sum(own[part]) for part in self._order}
        return tf.concat([sums[part] for part in self._parts], axis=0)


@dataclasses.dataclass
class LossScale:
    """Halves after an update that was not finite, and doubles after `growth_interval` that were.

    It multiplies the sum of a micro-batch's losses, not their mean, so it settles lower than in other toolkits.

    Attributes:
        value: The present scale.
        growth_interval: The number of finite updates in a row after which it doubles.
        minimum: It is never halved below this.
        finite_run: The number of finite updates since it last changed.
    """

    value: float = 256.0
    growth_interval: int = 1000
    minimum: float = 2.0**-10
    finite_run: int = dataclasses.field(default=0, init=False)

    def adjust(self, finite: bool) -> None:
        """Takes note of an update, given whether its gradient was `finite`."""
        self.finite_run = self.finite_run + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, self.minimum)
        elif self.finite_run >= self.growth_interval:
            self.value = self.value * 2
            self.finite_run = 0
