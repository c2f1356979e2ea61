"""Checks of bindings against the registered components. Each error names the line at fault and the fix."""

from collections.abc import Iterable
from typing import Any

from gin import config_parser

from rnnt.config import registry, syntax
from rnnt.errors import UserError, did_you_mean


def check_binding(key: str, bindings: syntax.Bindings) -> None:
    """Checks one binding of a config, whose modules must have been imported.

    Args:
        key: The binding to check.
        bindings: The whole config, for its macros.

    Raises:
        UserError: If the key or the value names a component, setting or macro that does not exist, or if the value
            is a word where the setting's default is a number.
    """
    value, origin = bindings[key]
    name, _, setting = key.rpartition(".")
    for component in map(syntax.without_scope, filter(None, [name, *syntax.components_in(value)])):
        if component not in (known := registry.registered_names()):
            raise UserError(
                f"{origin}: there is no component {component}.{did_you_mean(component, known)} "
                "One of your own needs @gin.register, and an import in the config."
            )
    for macro in syntax.macros_in(value):
        if macro not in bindings:
            raise UserError(f"{origin}: nothing sets the macro {macro}. Pass --gin.{macro}=VALUE.")
    if name:
        defaults = registry.defaults(name)
        if setting not in defaults:
            hint = did_you_mean(setting, defaults) or f" It has {', '.join(defaults) or 'none'}."
            raise UserError(f"{origin}: {name} has no setting {setting}.{hint}")
        check_not_a_word(origin, syntax.expand(value, bindings), defaults[setting])


def check_not_a_word(origin: str, value: Any, usual: Any) -> None:
    """Catches `10k` or `false`, which would pass as strings, since an override's string needs no quotes.

    Args:
        origin: Where the value came from, for the error message.
        value: The new value.
        usual: The setting's default or earlier value.

    Raises:
        UserError: If `value` is a string and `usual` is a number or a bool.
    """
    if isinstance(value, str) and isinstance(usual, int | float):
        expected = "True or False" if isinstance(usual, bool) else "a number"
        raise UserError(f"{origin}: {value!r} is a word, but {expected} belongs here.")


def check_used(overridden: Iterable[str], operative_config: str) -> None:
    """Checks that each override had an effect.

    Args:
        overridden: The keys that overrides set.
        operative_config: Gin's record of the bindings that were used.

    Raises:
        UserError: If a key is not in that record.
    """
    statements = syntax.parse(operative_config, "gin")
    used = [syntax.key_of(each) for each in statements if isinstance(each, config_parser.BindingStatement)]
    for key in overridden:
        if key not in used:
            raise UserError(
                f"Nothing that this command builds uses the override {key}.{did_you_mean(key, used)} "
                "Correct it or leave it out."
            )
