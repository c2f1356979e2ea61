"""Many variables as one flat vector."""

import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf


class Packing:
    """An order for named variables: matrices and kernels first, then vectors, each by name."""

    def __init__(self, variables: Mapping[str, keras.Variable]) -> None:
        self.names = sorted(variables, key=lambda name: (len(variables[name].shape) < 2, name))
        self.variables = [variables[name] for name in self.names]
        self._sizes = [math.prod(variable.shape) for variable in self.variables]
        self.size = sum(self._sizes)
        self.matrix_size = sum(math.prod(variable.shape) for variable in self.variables if len(variable.shape) > 1)

    def flatten(self, tensors: Sequence[tf.Tensor | tf.IndexedSlices | None]) -> list[tf.Tensor]:
        """One float32 vector for each variable, to be concatenated. None stands for zeros."""
        flat = []
        for tensor, size in zip(tensors, self._sizes, strict=True):
            dense = tf.zeros([size]) if tensor is None else tf.cast(tf.convert_to_tensor(tensor), tf.float32)
            flat.append(dense if dense.shape == [size] else tf.reshape(dense, [size]))
        return flat

    def read(self) -> tf.Tensor:
        return tf.concat([tf.zeros([0]), *self.flatten([variable.value for variable in self.variables])], axis=0)

    def write(self, vector: tf.Tensor) -> None:
        """In replica context, sets this replica's copy of each variable."""
        for variable, part in zip(self.variables, tf.split(vector, self._sizes) if self._sizes else [], strict=True):
            assign_locally(variable.value, tf.cast(tf.reshape(part, variable.shape), variable.dtype))

    def to_arrays(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(vector, np.cumsum(self._sizes))
        return {name: part.reshape(v.shape) for name, v, part in zip(self.names, self.variables, parts, strict=False)}

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[name].ravel() for name in self.names])


def assign_locally(variable: tf.Variable, value: tf.Tensor) -> None:
    """A mirrored variable's own `assign` would aggregate again a value on which the replicas already agree."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
