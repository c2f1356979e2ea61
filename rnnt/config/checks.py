"""Checks of bindings against the registered components. Each error names the line at fault and the fix."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from gin import config_parser

from rnnt.config import registry, syntax
from rnnt.errors import UserError, did_you_mean

_log = logging.getLogger(__name__)


def check_binding(key: str, bindings: syntax.Bindings) -> None:
    """Checks one binding of a config, whose modules must have been imported.

    Args:
        key: The binding to check.
        bindings: The whole config, for its macros.

    Raises:
        UserError: If the key or the value names a component, setting or macro that does not exist, or if the value
            is a word where the setting's default is a number.
    """
    value, origin, _ = bindings[key]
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
        check_not_a_word(origin, key, syntax.expand(value, bindings), defaults[setting])


def check_not_a_word(origin: str, key: str, value: Any, usual: Any) -> None:
    """Catches `10k` or `false`, which would pass as strings, since an override's string needs no quotes.

    Args:
        origin: Where the value came from, for the error message.
        key: The macro or setting, likewise.
        value: The new value.
        usual: The setting's default or earlier value.

    Raises:
        UserError: If `value` is a string and `usual` is a number or a bool.
    """
    if isinstance(value, str) and isinstance(usual, int | float):
        expected = "True or False" if isinstance(usual, bool) else "a number"
        raise UserError(f"{origin}: {key} is the word {value!r}, but {expected} belongs here.")


def check_macros_read(bindings: syntax.Bindings, written: Sequence[tuple[str, syntax.Binding]]) -> None:
    """Refuses a macro that a user's file sets in vain if its name is near to one that counts, and else warns of it.

    Args:
        bindings: The whole config.
        written: Every binding with its key, also those that a later one replaced.
    """
    read = {macro for _, binding in written for macro in syntax.macros_in(binding.value)}
    of_settings = {macro for key, binding in written if "." in key for macro in syntax.macros_in(binding.value)}
    for key, binding in bindings.items():
        if "." not in key and key not in read and binding.kind == "own":
            if hint := did_you_mean(key, sorted(of_settings)):
                raise UserError(f"{binding.origin}: nothing reads the macro {key}.{hint} Correct it or leave it out.")
            _log.warning("%s: nothing reads the macro %s, so it has no effect.", binding.origin, key)


def check_used(overridden: Iterable[str], bindings: syntax.Bindings, operative_config: str) -> None:
    """Checks that each override had an effect, and warns of the settings in a user's files that had none.

    Args:
        overridden: The keys that overrides set.
        bindings: The whole config. A file may serve several recipes, so its unused settings are no error.
        operative_config: Gin's record of the bindings that were used.

    Raises:
        UserError: If an override's key is not in that record.
    """
    statements = syntax.parse(operative_config, "gin")
    used = [syntax.key_of(each) for each in statements if isinstance(each, config_parser.BindingStatement)]
    for key in overridden:
        if key not in used:
            raise UserError(
                f"Nothing that this command builds uses the override {key}.{did_you_mean(key, used)} "
                "Correct it or leave it out."
            )
    in_any_scope = {*used, *map(syntax.without_scope, used)}
    for key, binding in bindings.items():
        if "." in key and key not in in_any_scope and binding.kind == "own":
            _log.warning("%s: nothing that this command builds uses %s.", binding.origin, key)
