"""Whether a config's value fits a setting's annotation, and what the annotation asks for in words.

A value is as `syntax.expand` gives it: literals, lists, dicts and references, none of them built yet.
"""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from rnnt.config import registry, syntax
from rnnt.config.ranges import Range

_PLAIN = {bool: "True or False", int: "a whole number", float: "a number", str: "text in quotes", type(None): "None"}


def fits(value: Any, annotation: Any) -> bool:
    """Returns False only if the value is certainly wrong. What a user's class or function gives is not judged."""
    if isinstance(value, syntax.Macro):  # Nothing sets it, which has a message of its own.
        return True
    if isinstance(value, syntax.Reference):
        return any(_reference_fits(value, each) for each in _alternatives(annotation))
    return any(_literal_fits(value, each) for each in _alternatives(annotation))


def takes_whole_numbers(annotation: Any) -> bool:
    """Returns whether the only numbers that fit are ints."""
    kinds = [_parts(each)[0] for each in _alternatives(annotation)]
    return int in kinds and float not in kinds


def describe(annotation: Any) -> str:
    """Returns what fits an annotation, such as "a whole number of at least 1, or None"."""
    return ", or ".join(map(_describe, _alternatives(annotation)))


def advice(annotation: Any) -> str:
    """Returns the advice of an annotation's `Range`, with a space before it; or nothing."""
    return "".join(f" {text}" for each in _alternatives(annotation) if (text := _range(each).advice))


def is_ours(made: Any) -> bool:
    """Returns whether this package defines a class or a function."""
    return (getattr(made, "__module__", None) or "").startswith("rnnt.")


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _range(annotation: Any) -> Range:
    return typing.get_args(annotation)[1] if typing.get_origin(annotation) is Annotated else Range()


def _parts(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """`Sequence[str]` as `Sequence` and `(str,)`."""
    if typing.get_origin(annotation) is Annotated:
        return _parts(typing.get_args(annotation)[0])
    return typing.get_origin(annotation) or annotation, typing.get_args(annotation)


def _literal_fits(value: Any, annotation: Any) -> bool:
    kind, arguments = _parts(annotation)
    if kind is bool:
        return value in (True, False)
    if kind in (int, float):
        return type(value) in (int, kind) and value in _range(annotation)
    if kind is Literal:
        return value in arguments
    if kind is Sequence and isinstance(value, str):
        return arguments == (str,)  # One name stands for a list of it.
    if kind is Sequence:
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    if kind is tuple:
        return isinstance(value, list) and len(value) == len(arguments) and all(map(fits, value, arguments))
    if kind is Mapping:
        return isinstance(value, dict) and all(all(map(fits, item, arguments)) for item in value.items())
    return isinstance(value, kind) if kind in _PLAIN else kind in (Any, inspect.Parameter.empty)


def _reference_fits(reference: syntax.Reference, annotation: Any) -> bool:
    name, kind = syntax.without_module(reference.name), _parts(annotation)[0]
    if kind in (Any, inspect.Parameter.empty) or not registry.is_registered(name):
        return True
    made = registry.component(syntax.without_scope(name))
    is_data = kind in (*_PLAIN, Literal, Sequence, tuple, Mapping)
    if not inspect.isclass(made):
        return reference.call or not is_data
    if built := _built_class(annotation):
        if reference.call:
            return not is_ours(made) and not issubclass(made, built)
        return not is_ours(made) or issubclass(made, built)
    if annotation is Callable:  # A class or an instance.
        return True
    if is_data or not reference.call:
        return False
    return not is_ours(made) or typing.Protocol in kind.__bases__ or issubclass(made, kind)


def _built_class(annotation: Any) -> type | None:
    """`Encoder` for `Callable[..., Encoder]`: the setting takes a class, which its owner builds."""
    kind, arguments = _parts(annotation)
    return arguments[-1] if kind is Callable and arguments and is_ours(arguments[-1]) else None


def _describe(annotation: Any) -> str:
    kind, arguments = _parts(annotation)
    if kind in _PLAIN:
        return f"{_PLAIN[kind]}{_range(annotation)}"
    if kind is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if kind is Sequence:
        return f"a list in which each is {describe(arguments[0])}"
    if kind is tuple:
        return f"({', '.join(map(describe, arguments))})"
    if kind is Mapping:
        return f"a dict from {describe(arguments[0])} to {describe(arguments[1])}"
    if built := _built_class(annotation):
        return f"a class, written without parentheses{_examples(built, '')}"
    if kind is Callable:
        return "a component, written @Name" if annotation is Callable else "a component, written @Name()"
    return f"an instance, written with parentheses{_examples(kind, '()')}"


def _examples(base: type, call: str) -> str:
    made = {name: registry.component(name) for name in sorted(set(registry.registered_names()))}
    names = [name for name, each in made.items() if inspect.isclass(each) and base in each.__mro__]
    return f" ({', '.join(f'@{name}{call}' for name in names)})" if 0 < len(names) <= 6 else f", as @Name{call}"
