"""The Keras layer that components derive from, and how its weights are made, frozen, named and selected."""

import contextlib
import contextvars
import copy
import fnmatch
import itertools
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.ops.devices import is_large, lazy_zeros
from rnnt.ops.graph import recomputed
from rnnt.structs import Context

__all__ = ["Module", "named_weights"]

Value = TypeVar("Value")

_INITIALIZING = contextvars.ContextVar("initializing", default=True)


class Module(keras.layers.Layer):
    """A layer that is told its sizes, makes its weights when constructed, and casts by itself.

    Keras casts only inside `call`, which would leave every other method in the wrong precision.
    A subclass implements `call`.

    Args:
        name: Of the layer in graphs, and in the keys of its dropout. Checkpoints go by attributes instead.

    Attributes:
        recompute: Gradient checkpointing: the backward pass runs `call` again, with the same dropout masks, rather
            than keep its activations. That saves their memory, and costs a forward pass.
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
                if isinstance(value, Context):
                    return scopes.enter_context(value._for_layer(self.name, self))
                return value

            positional = [scoped(value) for value in arguments]
            named = {name: scoped(value) for name, value in keywords.items()}
            if self.recompute:
                return self._call_with_gradient_checkpointing(positional, named)
            return self.call(*positional, **named)

    def _call_with_gradient_checkpointing(self, positional: list, named: dict[str, Any]) -> Any:
        contexts = [_snapshot(value) for value in tf.nest.flatten((positional, named))]

        def forward(positional: list, named: dict[str, Any]) -> Any:
            return self.call(*positional, **named)

        def again(*inputs: Any) -> Any:
            pairs = zip(contexts, tf.nest.flatten(inputs), strict=True)
            leaves = [_snapshot(context) or value for context, value in pairs]
            return forward(*tf.nest.pack_sequence_as(inputs, leaves))

        return recomputed(self, forward, again, (positional, named))

    def parameter(self, name: str, shape: Sequence[int], initializer: Any, trainable: bool = True) -> keras.Variable:
        """Makes a float32 weight. Keep it in an attribute, whose name is then its name in checkpoints.

        Args:
            name: Keras's name for it.
            shape: Its sizes.
            initializer: A Keras initializer, or the name of one.
            trainable: False for statistics, which no optimizer updates.
        """
        is_deferred = is_large(shape) and not _INITIALIZING.get()
        first = lazy_zeros if is_deferred else initializer
        weight = self.add_weight(name=name, shape=tuple(shape), initializer=first, trainable=trainable, autocast=False)
        if is_deferred:
            weight.deferred_initializer = initializer
        return weight

    def cast(self, value: tf.Tensor | keras.Variable) -> tf.Tensor:
        """Returns a tensor or a weight in the precision that this layer computes in."""
        return tf.cast(tf.convert_to_tensor(value), self.compute_dtype)


def _snapshot(value: Any) -> Context | None:
    """For a context, a copy that will draw the keys that it draws from now on."""
    if not isinstance(value, Context):
        return None
    context = copy.copy(value)
    context._scope = copy.deepcopy(value._scope)
    return context


@contextlib.contextmanager
def building(precision: str, seed: int) -> Iterator[None]:
    """Layers made within it take this precision, and initial weights from `seed`. Neither leaks out."""
    policy = keras.config.dtype_policy()
    state = random.getstate()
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
    weight.trainable = False
    weight.frozen = True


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
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _walk(item, f"{path}/{key}", visited)
    elif isinstance(value, keras.layers.Layer) and id(value) not in visited:
        visited.add(id(value))
        owned = {id(weight) for weight in value.weights}
        members = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        if isinstance(value, keras.Model):
            members["layers"] = value.layers
        for name, weight in _walk(members, path, visited):
            if id(weight) in owned:
                yield name, weight
        for weight in value.weights:
            yield f"{path}/{weight.name}", weight


def by_part(named: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the same values under the names that settings use, which lack an objective's `model/`."""
    return {name.removeprefix("model/"): value for name, value in named.items()}


def within(part: str, name: str) -> bool:
    """Says whether a weight or a layer lies in the submodule `part`, in which `*` stands for any text."""
    return fnmatch.fnmatchcase(f"{name}/", f"{part.rstrip('/')}/*")


def select(setting: str, parts: Sequence[str], names: Collection[str], where: str) -> list[str]:
    """Returns the `names` within any of the submodules `parts`.

    Args:
        setting: The attribute of `FineTuning` that names the submodules, for the error message.
        where: What the names are of, likewise.

    Raises:
        UserError: If a submodule holds none of the names.
    """
    selected: set[str] = set()
    for part in parts:
        matches = [name for name in names if within(part, name)]
        if not matches:
            raise UserError(
                f"FineTuning.{setting} names {part!r}, which is not a submodule of {where}. "
                f"Choose from {', '.join(_nearest_submodules(part, names))}."
            )
        selected.update(matches)
    return [name for name in names if name in selected]


def _nearest_submodules(part: str, names: Collection[str]) -> list[str]:
    """The children of the deepest submodule that exists on the way to `part`."""
    prefixes = _all_prefixes(names)
    parent = max((prefix for prefix in prefixes if within(prefix, part)), key=len, default="")
    children = [prefix for prefix in prefixes if prefix.rpartition("/")[0] == parent]
    return children or [parent]


def whole_parts(names: Collection[str], among: Collection[str]) -> list[str]:
    """Returns the largest submodules that hold `names` and nothing else of `among`."""
    mixed = set(_all_prefixes(other for other in among if other not in names))
    found = []
    for name in names:
        found.append(next(prefix for prefix in _prefixes(name) if prefix not in mixed))
    return list(dict.fromkeys(found))


def _all_prefixes(names: Iterable[str]) -> list[str]:
    """Each once, in order."""
    return list(dict.fromkeys(itertools.chain.from_iterable(map(_prefixes, names))))


def _prefixes(name: str) -> list[str]:
    """`a/b/c` to `a`, `a/b` and `a/b/c`."""
    steps = name.split("/")
    return ["/".join(steps[:count]) for count in range(1, len(steps) + 1)]
