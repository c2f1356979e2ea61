"""Hands a config to gin: imports its modules, checks its bindings and binds them."""

import importlib
import logging
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

import gin

from rnnt.config import checks, registry, syntax
from rnnt.config.gin_state import GinState
from rnnt.config.reading import Statements
from rnnt.errors import UserError

_log = logging.getLogger(__name__)


def import_modules(config: Statements) -> dict[str, Exception]:
    """Imports a config's modules, which registers their components.

    Returns:
        The error of each import statement that failed, by the statement's text.
    """
    gin.enter_interactive_mode()  # For good: a notebook's cell may register its class again.
    failures = {}
    with GinState().installed():  # Gin registers nothing while the program's own config is locked.
        for statement, (module, _) in config.imports.items():
            try:
                importlib.import_module(module)
            except Exception as error:  # Importing runs the user's code, which may raise anything.
                failures[statement] = error
    registry.prefer_users_components()
    return failures


def load_all(config: Statements) -> None:
    """Binds the whole config in gin's current state.

    Raises:
        UserError: If a module is missing, or a binding fails `checks.check_binding`.
    """
    for statement, error in import_modules(config).items():
        if not isinstance(error, ImportError):
            raise error
        raise UserError(_describe_import(config, statement, error)) from error
    gin.parse_config([*config.imports])  # For the operative config to list them.
    for key in config.bindings:
        _bind(key, config.bindings)


def load_for(root: str, config: Statements) -> None:
    """Binds a config of which only one component will be built. Whatever that does not need may be missing.

    Args:
        root: The name of that component.
        config: The config. Its overrides count as needed.

    Raises:
        UserError: If a needed binding fails `checks.check_binding`. The message names the imports that failed.
    """
    failures = import_modules(config)
    notes = [_describe_import(config, statement, error) for statement, error in failures.items()]
    for note in notes:
        _log.debug("Going on without an import: %s", note)
    gin.parse_config([statement for statement in config.imports if statement not in failures])
    needed = reachable([*_bound_keys(root, config.bindings), *config.overridden], config.bindings)
    for key in config.bindings:
        try:
            _bind(key, config.bindings)
        except UserError as error:
            unavailable = _Unavailable("\n".join([str(error), *notes]))
            if key in needed:
                raise UserError(unavailable.message) from error
            name, _, setting = key.rpartition(".")
            if not name or (registry.is_registered(name) and setting in registry.defaults(name)):
                gin.bind_parameter(key if name else f"%{key}", unavailable)


class _Unavailable:
    """Stands for a value that names a missing component, so that its setting never falls back on a default."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __deepcopy__(self, memo: Any) -> NoReturn:  # Gin copies each value that it passes to a component.
        raise UserError(self.message)


def _bind(key: str, bindings: syntax.Bindings) -> None:
    checks.check_binding(key, bindings)
    gin.parse_config(f"{key} = {bindings[key].value!r}")


def _describe_import(config: Statements, statement: str, error: Exception) -> str:
    origin, cause = config.imports[statement].origin, str(error).partition("\n")[0]
    if isinstance(error, ImportError):
        return f"{origin}: {cause}. Install the module, or put it on PYTHONPATH."
    return f"{origin}: `{statement}` raised {type(error).__name__}: {cause}"


def _bound_keys(component: str, keys: Collection[str]) -> list[str]:
    """Those of `keys` that set `scope/Name` or `Name`."""
    return [key for key in keys if key.rpartition(".")[0] in (component, syntax.without_scope(component))]


def reachable(keys: Iterable[str], bindings: syntax.Bindings) -> set[str]:
    """`keys`, and the keys of the macros and components that their values name, and so on."""
    found, pending = set(), list(keys)
    while pending:
        if (key := pending.pop()) in bindings and key not in found:
            found.add(key)
            pending += syntax.macros_in(bindings[key].value)
            for component in syntax.components_in(bindings[key].value):
                pending += _bound_keys(component, bindings)
    return found
