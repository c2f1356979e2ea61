"""`Config`, the one way in to gin for the rest of the package."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gin

from rnnt.config import checks, loading, registry, syntax, value_checks
from rnnt.config.comparing import differences as differences
from rnnt.config.comparing import effective_settings
from rnnt.config.gin_state import GinState
from rnnt.config.reading import read_config
from rnnt.config.search_path import is_in_base
from rnnt.config.search_path import shipped_configs as shipped_configs
from rnnt.errors import UserError


class Config:
    """Gin bindings, held apart from gin's global state so that several configs can live in one process.

    Making one only reads and parses. Modules are imported, and names checked, on entering `active()`.

    Args:
        gin_files: Read in order. Each is looked for from the working folder, on `search_path`, then among the
            shipped configs; an include is looked for beside its file first.
        overrides: `NAME=VALUE`, applied after the files. A word or a path may go unquoted.
        search_path: More folders of configs.

    Raises:
        UserError: If a file is missing or is not gin's syntax, an override is malformed, or a macro is misspelt.
    """

    def __init__(self, gin_files: Iterable[str], overrides: Iterable[str] = (), search_path: Sequence[str] = ()):
        self._statements = read_config(gin_files, overrides, search_path)
        self._bindings = self._statements.bindings
        self._inference_only = False
        self._state = GinState()
        self._warned: set[str] = set()

    def for_inference(self) -> "Config":
        """Returns the same config, but with an `active()` that needs only what `ModelRecipe` leads to.

        Hooks, objectives and optimizers may then be unregistered, and their modules missing. Building a component
        that is bound to one of those raises `UserError`.
        """
        config = copy.copy(self)
        config._inference_only, config._state = True, GinState()
        return config

    def inheriting(self, source: "Config", roots: Iterable[str]) -> "Config":
        """Returns the same config, with what `roots` lead to in `source` in the place of `base.gin`'s bindings.

        Args:
            source: Its imports come along, if they can be imported.
            roots: Keys, such as "ModelRecipe.model".
        """
        failures = loading.import_modules(source._statements)
        imports = {text: each for text, each in source._statements.imports.items() if text not in failures}
        own = {key: each for key, each in self._bindings.items() if not is_in_base(each.origin)}
        inherited = {key: source._bindings[key] for key in loading.reachable(roots, source._bindings)}
        return self._with(imports | self._statements.imports, self._bindings | inherited | own)

    def with_values(self, values: Mapping[str, Any], origin: str) -> "Config":
        """Returns the same config, with plain values bound to some keys. Messages say that they come from `origin`."""
        bound = {key: syntax.Binding(value, origin) for key, value in values.items()}
        return self._with(self._statements.imports, self._bindings | bound)

    def rebind(self, macros: Mapping[str, Any], origin: str) -> None:
        """Changes macros of this config, within `active()`, for the components that are built from now on."""
        self._bindings = self._bindings | {name: syntax.Binding(value, origin) for name, value in macros.items()}
        self._statements = self._statements._replace(bindings=self._bindings)
        gin.parse_config([f"{name} = {value!r}" for name, value in macros.items()])

    def _with(self, imports: dict[str, syntax.Import], bindings: dict[str, syntax.Binding]) -> "Config":
        config = copy.copy(self)
        config._statements = self._statements._replace(imports=imports, bindings=bindings)
        config._bindings, config._state = bindings, GinState()
        return config

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within the block gin holds these bindings and no others; after it, gin holds what it did before.

        Blocks nest, also within a component's constructor. Entering a config that is already entered parses nothing,
        and adds to the same record of used bindings.

        Raises:
            UserError: If a module, component, setting or macro does not exist, if a value fails `check_values`, or
                if a component that is built in the block lacks a binding that it needs.
        """
        is_first = not self._state.is_entered
        if is_first:
            self._state = GinState()
            self.check_values()
        try:
            with self._state.installed():
                if is_first and self._inference_only:
                    loading.load_for("ModelRecipe", self._statements)
                elif is_first:
                    loading.load_all(self._statements)
                if is_first:
                    whole = value_checks.whole_numbers(self._needed(), self._bindings)
                    gin.parse_config([f"{key} = {number}" for key, number in whole.items()])
                yield
        except UserError as error:
            if (plain := _without_gins_notes(error)) is error:
                raise
            raise plain from plain.__cause__
        except TypeError as error:
            if "Gin had values bound for" not in str(error):
                raise
            raise UserError(f"The config lacks a binding: {error}\nStart it with: include 'base.gin'") from error

    def check_values(self, allow_none: bool = False) -> None:
        """Checks each value that would reach one of this package's components against the setting's annotation.

        What a run folder stores gets only a warning, so that a run which an earlier release let pass still opens.

        Args:
            allow_none: Lets None pass everywhere, for a config whose blanks are yet to be filled in.

        Raises:
            UserError: If a value has the wrong type or is out of range.
        """
        loading.import_modules(self._statements)
        value_checks.check_values(self._needed(), self._bindings, allow_none, self._warned)

    def _needed(self) -> set[str]:
        """The keys that the recipes lead to. `base.gin` also wires up components that are not chosen."""
        roots = ("ModelRecipe.",) if self._inference_only else ("ModelRecipe.", "Recipe.")
        return loading.reachable([key for key in self._bindings if key.startswith(roots)], self._bindings)

    def refuse_unused(self) -> str:
        """Checks that each override had an effect. Call it within `active()`, once everything is built.

        Returns:
            The operative config: gin text of every setting that was used, with defaults.

        Raises:
            UserError: If nothing that was built used an override.
        """
        operative = gin.operative_config_str()
        checks.check_used(self._statements.overridden, {} if self._inference_only else self._bindings, operative)
        return operative

    def uses(self, key: str, roots: Iterable[str] | None = None) -> bool:
        """Whether a macro or setting reaches what the keys `roots` lead to; by default, anything that is built."""
        return key in (self._needed() if roots is None else loading.reachable(roots, self._bindings))

    def is_overridden(self, key: str) -> bool:
        """Whether an override set a key, rather than a file."""
        return key in self._statements.overridden

    def text(self) -> str:
        """Returns the config as one gin file without includes, with the overrides applied."""
        keys = sorted(self._bindings, key=lambda key: ("." in key, key))
        return (
            "\n".join([*self._statements.imports, *(f"{key} = {self._bindings[key].value!r}" for key in keys)]) + "\n"
        )

    def values(self) -> dict[str, Any]:
        """Returns each binding's value as written, by key, except for those that only pass a macro on."""
        return {
            key: value for key, (value, *_) in sorted(self._bindings.items()) if not isinstance(value, syntax.Macro)
        }

    def value(self, key: str) -> Any:
        """Looks up one value, without building anything.

        Args:
            key: A macro, such as "SEED", or a setting, such as "Recipe.eval_data".

        Returns:
            The bound value with its macros replaced; else the setting's default, of a class its name; else None.

        Raises:
            UserError: If the key is not bound and its component is not registered.
        """
        if binding := self._bindings.get(key) or self._bindings.get(syntax.without_scope(key)):
            return syntax.expand(binding.value, self._bindings)
        name, _, setting = key.rpartition(".")
        default = registry.defaults(name).get(setting) if name else None
        return default.__name__ if isinstance(default, type) else syntax.expand(default, self._bindings)

    def settings(self, roots: Iterable[str] | None = None, ignoring: Sequence[str] = ()) -> dict[str, str]:
        """Lists what the config would build, for `differences` to compare. Its components need not be registered.

        Args:
            roots: Keys, such as "ModelRecipe.model". By default, every bound setting.
            ignoring: Macros to leave as names, so that their values do not count.

        Returns:
            By key, the text of the value of each root and of each setting of the components that the roots lead to,
            with defaults filled in and macros replaced.
        """
        loading.import_modules(self._statements)
        roots = [key for key in self._bindings if "." in key] if roots is None else roots
        return effective_settings(self._bindings, roots, ignoring)


def _without_gins_notes(error: BaseException) -> BaseException:
    """Gin raises a constructor's error anew for each component that was being built, with a line on that added."""
    while "In call to configurable" in str(error) and isinstance(error.__context__, UserError):
        error = error.__context__
    return error
