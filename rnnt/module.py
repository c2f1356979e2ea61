"""The Keras layer that components derive from, and stable names for their weights."""

import contextlib
import contextvars
import math
import mmap
import random
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rnnt.structs import Context

__all__ = ["Module", "named_weights"]

_INITIALIZING = contextvars.ContextVar("initializing", default=True)
_LARGE = 1 << 16  # Numbers in a weight.


class Module(keras.layers.Layer):
    """A layer that is told its sizes, makes its weights when constructed, and casts by itself.

    Keras casts only inside `call`, which would leave every other method in the wrong precision.
    A subclass implements `call`.

    Args:
        name: Of the layer in graphs, and in the keys of its dropout. Checkpoints go by attributes instead.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.built = True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs `call`. A `Context` among the arguments is replaced by one whose random keys are this layer's."""
        # Keras's dispatch has nothing left to do here, and would refuse a Context as a positional argument.
        with tf.name_scope(self.name), contextlib.ExitStack() as scopes:

            def scoped(value: Any) -> Any:
                return scopes.enter_context(value._for_layer(self.name, self)) if isinstance(value, Context) else value

            return self.call(*map(scoped, arguments), **{name: scoped(value) for name, value in keywords.items()})

    def parameter(self, name: str, shape: Sequence[int], initializer: Any, trainable: bool = True) -> keras.Variable:
        """Makes a float32 weight. Keep it in an attribute, whose name is then its name in checkpoints.

        Args:
            name: Keras's name for it.
            shape: Its sizes.
            initializer: A Keras initializer, or the name of one.
            trainable: False for statistics, which no optimizer updates.
        """
        initializer = initializer if _INITIALIZING.get() else _lazy_zeros
        return self.add_weight(
            name=name, shape=tuple(shape), initializer=initializer, trainable=trainable, autocast=False
        )

    def cast(self, value: tf.Tensor | keras.Variable) -> tf.Tensor:
        """Returns a tensor or a weight in the precision that this layer computes in."""
        return tf.cast(tf.convert_to_tensor(value), self.compute_dtype)


@contextlib.contextmanager
def building(precision: str, seed: int) -> Iterator[None]:
    """Layers made within it take this precision, and initial weights from `seed`. Neither leaks out."""
    policy, state = keras.config.dtype_policy(), random.getstate()
    keras.config.set_dtype_policy(precision)
    random.seed(seed)  # Keras's initializers draw their seeds from it.
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
        random.setstate(state)


@contextlib.contextmanager
def uninitialized() -> Iterator[None]:
    """A `Module` made within it gets weights of zeros, which cost no time or memory until they are assigned."""
    token = _INITIALIZING.set(False)
    try:
        yield
    finally:
        _INITIALIZING.reset(token)


def assign_large(weight: keras.Variable, array: np.ndarray) -> None:
    """Does what `weight.assign(array)` does, but with one copy, which then is the weight's memory.

    glibc cannot reuse the aligned blocks that TensorFlow's own copies leave, so a model would take twice its size.
    """
    if array.size < _LARGE or array.dtype != np.float32:
        weight.assign(array)
        return
    pages = _own_pages(array.shape)
    columns = array.shape[-1] if array.flags.c_contiguous else 8  # A transposition in strips stays in the cache.
    for first in range(0, array.shape[-1], columns):
        pages[..., first : first + columns] = array[..., first : first + columns]
    weight.assign(tf.experimental.dlpack.from_dlpack(pages.__dlpack__()))


def _lazy_zeros(shape: Sequence[int], dtype: str) -> tf.Tensor:
    if math.prod(shape) < _LARGE or dtype != "float32":
        return tf.zeros(shape, dtype)
    return tf.experimental.dlpack.from_dlpack(_own_pages(shape).__dlpack__())


def _own_pages(shape: Sequence[int]) -> np.ndarray:
    """float32 zeros outside the heap. They take memory once they are written, and give it back when they are freed."""
    return np.frombuffer(mmap.mmap(-1, 4 * math.prod(shape), access=mmap.ACCESS_COPY), np.float32).reshape(shape)


def layers_within(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """The layer and all below it. Keras has no public way to list them."""
    return layer._flatten_layers()


def named_weights(layer: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Every weight once, under the attributes that lead to it, as in `encoder/blocks/3/norm/scale`.

    `tf.train.Checkpoint` leaves out layers held in lists, and Keras's own names depend on what was built before.

    Args:
        layer: Its sublayers may lie in attributes, lists, tuples and dicts.

    Raises:
        ValueError: If two weights that no attribute holds have the same name.
    """
    found: dict[int, tuple[str, keras.Variable]] = {}
    for name, weight in _walk(layer, "", set()):
        found.setdefault(id(weight), (name.lstrip("/"), weight))
    named = dict(found.values())
    if len(named) != len(found):
        raise ValueError(f"Two weights of {layer.name} have one name. Keep each in an attribute of its layer.")
    return named


def _walk(value: Any, path: str, visited: set[int]) -> Iterator[tuple[str, keras.Variable]]:
    if isinstance(value, keras.Variable):
        yield path, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, f"{path}/{key}", visited)
    elif isinstance(value, keras.layers.Layer) and id(value) not in visited:
        visited.add(id(value))
        owned = {id(weight) for weight in value.weights}
        members = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        if isinstance(value, keras.Model):
            members["layers"] = value.layers
        yield from ((name, weight) for name, weight in _walk(members, path, visited) if id(weight) in owned)
        yield from ((f"{path}/{weight.name}", weight) for weight in value.weights)
