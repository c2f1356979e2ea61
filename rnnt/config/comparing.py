"""Compares configs by what they would build, whatever macros, files and defaults they use to say it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rnnt.config import registry, syntax


def effective_settings(bindings: syntax.Bindings, roots: Iterable[str], ignoring: Sequence[str]) -> dict[str, str]:
    """Returns the text of each setting that `roots` lead to, by key. `Config.settings` describes the arguments."""
    found: dict[str, str] = {}
    of_defaults: dict[str, str] = {}
    pending = list(roots)
    while pending:
        if (key := pending.pop()) in found:
            continue
        binding = bindings.get(key) or bindings.get(syntax.without_scope(key))
        value = syntax.expand(binding.value if binding else _default(key), bindings, ignoring)
        found[key] = repr(value)
        for name in syntax.components_in(value):
            keys = _keys_of(name, bindings)
            if binding:
                pending += keys
            else:  # Python builds a default, so gin's bindings do not reach it.
                of_defaults |= effective_settings({}, keys, ())
    return of_defaults | found


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Lists what changed between two results of `Config.settings`.

    Args:
        before: The settings of the earlier config.
        after: The settings of the later one.

    Returns:
        A line `KEY: OLD -> NEW` for each key that both have with different values. So a replaced component gives
        one line, and not another for each of its settings.
    """
    keys = sorted(key for key in before.keys() & after.keys() if before[key] != after[key])
    return [f"{key}: {before[key]} -> {after[key]}" for key in keys]


def _keys_of(name: str, bindings: syntax.Bindings) -> list[str]:
    """The keys of a component's settings. Of one that is not registered, only the bound ones are known."""
    if registry.is_registered(name):
        return [f"{name}.{setting}" for setting in registry.defaults(name)]
    owners = (name, syntax.without_scope(name))
    return [f"{name}.{key.rpartition('.')[2]}" for key in bindings if key.rpartition(".")[0] in owners]


def _default(key: str) -> Any:
    """A setting's default as a config would write it, so that binding a setting to its default changes nothing."""
    name, _, setting = key.rpartition(".")
    if not registry.is_registered(name):
        return None
    factory = registry.default_factory(name, setting)
    default = factory or registry.defaults(name).get(setting)
    if registered := registry.name_of(default):
        return syntax.Reference(registered, call=factory is not None)
    return factory() if factory in (list, tuple, dict) else default
