"""The components that gin knows: their names and settings, and building one."""

import inspect
from typing import Any

import gin

from rnnt.errors import UserError, did_you_mean


def registered_names() -> list[str]:
    # gin has no public way to list its registry.
    return [entry.name for _, entry in gin.config._REGISTRY.items() if entry.module != "gin"]


def component(name: str) -> Any:
    """The class or function that is registered under a name."""
    if name not in registered_names():
        raise UserError(f"There is no component {name}.{did_you_mean(name, registered_names())}")
    return gin.config._REGISTRY.get_match(name).wrapped


def signature(name: str) -> dict[str, inspect.Parameter]:
    """What can be bound of a component, whose name may have a scope."""
    made = component(name.rpartition("/")[2])
    parameters = inspect.signature(made.__init__ if inspect.isclass(made) else made).parameters
    return {
        key: parameter
        for key, parameter in parameters.items()
        if key != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def defaults(name: str) -> dict[str, Any]:
    """A component's settings with their defaults, or None where they have none."""
    return {key: None if each.default is each.empty else each.default for key, each in signature(name).items()}


def build(registered: type | str) -> Any:
    """An instance of a registered class, with the active bindings."""
    return gin.get_configurable(registered)()
