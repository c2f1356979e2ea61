"""Checks the values that a config gives to this package's components against their annotations."""

import inspect
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from rnnt.config import annotations, registry, syntax
from rnnt.errors import UserError

_log = logging.getLogger(__name__)


def check_values(keys: Iterable[str], bindings: syntax.Bindings, allow_none: bool, warned: set[str]) -> None:
    """Refuses a value of the wrong type or out of range, or warns of it if a run folder stores it.

    Args:
        keys: The bindings to check.
        bindings: The whole config, for its macros.
        allow_none: Whether None passes everywhere.
        warned: The warnings that are not to be repeated. New ones are added.
    """
    for key, annotation in _annotated(keys):
        value = syntax.expand(bindings[key].value, bindings)
        if annotations.fits(value, annotation) or (allow_none and value is None):
            continue
        source = _source(key, bindings)
        taker = "it" if source == key else f"it sets {key}, which"
        message = (
            f"{bindings[source].origin}: {source} is {value!r:.200}, but {taker} takes "
            f"{annotations.describe(annotation)}."
        )
        if not _is_stored(key, bindings):
            raise UserError(message + annotations.advice(annotation))
        if message not in warned:
            warned.add(message)
            _log.warning("%s The run keeps its value.", message)


def whole_numbers(keys: Iterable[str], bindings: syntax.Bindings) -> dict[str, int]:
    """Returns as ints the floats such as `1e4` that those of `keys` get which take an int, by the key that holds it."""
    sources = (_source(key, bindings) for key, each in _annotated(keys) if annotations.takes_whole_numbers(each))
    values = {source: bindings[source].value for source in sources}
    return {source: int(value) for source, value in values.items() if isinstance(value, float) and value.is_integer()}


def _annotated(keys: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """A user's own annotations are not enforced, since nothing has held them to be exact."""
    for key in sorted(keys):
        name, _, setting = key.rpartition(".")
        if name and registry.is_registered(name) and setting in (parameters := registry.signature(name)):
            made = registry.component(syntax.without_scope(name))
            if annotations.is_ours(made.__init__ if inspect.isclass(made) else made):
                yield key, parameters[setting].annotation


def _source(key: str, bindings: syntax.Bindings) -> str:
    """The macro that a key's value comes from, through any others; else the key."""
    value = bindings[key].value
    return _source(value.name, bindings) if isinstance(value, syntax.Macro) and value.name in bindings else key


def _is_stored(key: str, bindings: syntax.Bindings) -> bool:
    macros = (name for name in syntax.macros_in(bindings[key].value) if name in bindings)
    return bindings[key].kind == "stored" and all(_is_stored(name, bindings) for name in macros)
