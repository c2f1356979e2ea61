"""The Keras layer that components derive from, and stable names for their weights."""

import contextlib
import contextvars
import copy
import fnmatch
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.ops.devices import is_large, lazy_zeros
from rnnt.ops.graph import recomputed
from rnnt.structs import Context

__all__ = ["Module", "named_weights"]

_INITIALIZING = contextvars.ContextVar("initializing", default=True)


class Module(keras.layers.Layer):
    """A layer that is told its sizes, makes its weights when constructed, and casts by itself.

    Keras casts only inside `call`, which would leave every other method in the wrong precision.
    A subclass implements `call`.

    Args:
        name: Of the layer in graphs, and in the keys of its dropout. Checkpoints go by attributes instead.

    Attributes:
        recompute: Whether the backward pass runs `call` again, with the same dropout masks, rather than keep its
            intermediate results. That saves their memory, and costs a forward pass.
    """

    recompute = False

    def __init__(self, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.built = True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs `call`. A `Context` among the arguments is replaced by one whose random keys are this layer's."""
        # Keras's dispatch has nothing left to do here, and would refuse a Context as a positional argument.
        with tf.name_scope(self.name), contextlib.ExitStack() as scopes:

            def scoped(value: Any) -> Any:
                return scopes.enter_context(value._for_layer(self.name, self)) if isinstance(value, Context) else value

            inputs = [*map(scoped, arguments)], {name: scoped(value) for name, value in keywords.items()}
            if not self.recompute:
                return self.call(*inputs[0], **inputs[1])
            rewound = [_rewound(value) for value in tf.nest.flatten(inputs)]

            def again(*inputs: Any) -> Any:
                pairs = zip(rewound, tf.nest.flatten(inputs), strict=True)
                arguments, keywords = tf.nest.pack_sequence_as(inputs, [_rewound(old) or new for old, new in pairs])
                return self.call(*arguments, **keywords)

            return recomputed(self, lambda arguments, keywords: self.call(*arguments, **keywords), again, inputs)

    def parameter(self, name: str, shape: Sequence[int], initializer: Any, trainable: bool = True) -> keras.Variable:
        """Makes a float32 weight. Keep it in an attribute, whose name is then its name in checkpoints.

        Args:
            name: Keras's name for it.
            shape: Its sizes.
            initializer: A Keras initializer, or the name of one.
            trainable: False for statistics, which no optimizer updates.
        """
        defers = is_large(shape) and not _INITIALIZING.get()
        first = lazy_zeros if defers else initializer
        weight = self.add_weight(name=name, shape=tuple(shape), initializer=first, trainable=trainable, autocast=False)
        if defers:
            weight.deferred_initializer = initializer
        return weight

    def cast(self, value: tf.Tensor | keras.Variable) -> tf.Tensor:
        """Returns a tensor or a weight in the precision that this layer computes in."""
        return tf.cast(tf.convert_to_tensor(value), self.compute_dtype)


def _rewound(value: Any) -> Context | None:
    """For a context, a copy that will draw the keys that it draws from now on."""
    if not isinstance(value, Context):
        return None
    context = copy.copy(value)
    context._scope = copy.deepcopy(value._scope)
    return context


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
    """A `Module` made within it gets zeros for its large weights, which cost nothing until they are assigned."""
    token = _INITIALIZING.set(False)
    try:
        yield
    finally:
        _INITIALIZING.reset(token)


def initialize(weight: keras.Variable) -> None:
    """Gives a weight that was made `uninitialized` the value that it would have had, unless it has been assigned."""
    initializer = vars(weight).pop("deferred_initializer", None)
    if initializer is not None and not weight.numpy().any():
        weight.assign(keras.initializers.get(initializer)(tuple(weight.shape), dtype=weight.dtype))


def freeze_weight(weight: keras.Variable) -> None:
    """Keeps training from changing a weight, be it a parameter or a moving statistic."""
    weight.frozen_parameter = weight.trainable or is_frozen_parameter(weight)
    weight.trainable, weight.frozen = False, True


def is_frozen(weight: keras.Variable) -> bool:
    return getattr(weight, "frozen", False)


def is_frozen_parameter(weight: keras.Variable) -> bool:
    """Says whether a weight is frozen, and is no statistic."""
    return getattr(weight, "frozen_parameter", False)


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


Value = TypeVar("Value")


def by_part(named: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the same values under the names that settings use, which lack an objective's `model/`."""
    return {name.removeprefix("model/"): value for name, value in named.items()}


def within(part: str, name: str) -> bool:
    """Says whether a weight or a layer belongs to a part, in which `*` stands for any text."""
    return fnmatch.fnmatchcase(f"{name}/", f"{part.rstrip('/')}/*")


def select(setting: str, parts: Sequence[str], names: Collection[str], where: str) -> list[str]:
    """Returns the `names` within any of the `parts`.

    Args:
        setting: The attribute of `FineTuning` that names the parts, for the error message.
        where: What the names are of, likewise.

    Raises:
        UserError: If a part holds none of the names.
    """
    for part in parts:
        if not any(within(part, name) for name in names):
            known = max(
                (start for name in names for start in _starts(name) if within(start, part)), key=len, default=""
            )
            depth = known.count("/") + 1 if known else 0
            choices = dict.fromkeys(_starts(name)[depth] for name in names if name.startswith(f"{known}/".lstrip("/")))
            raise UserError(
                f"FineTuning.{setting} names {part!r}, which is not a part of {where}. "
                f"Choose from {', '.join(choices) or known}."
            )
    return [name for name in names if any(within(part, name) for part in parts)]


def whole_parts(names: Collection[str], among: Collection[str]) -> list[str]:
    """Returns the shortest starts of `names` under which nothing else of `among` lies."""
    mixed = {start for other in among if other not in names for start in _starts(other)}
    return list(dict.fromkeys(next(start for start in _starts(name) if start not in mixed) for name in names))


def _starts(name: str) -> list[str]:
    """`a/b/c` to `a`, `a/b` and `a/b/c`."""
    steps = name.split("/")
    return ["/".join(steps[:count]) for count in range(1, len(steps) + 1)]
