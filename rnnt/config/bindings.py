"""Finding, parsing, comparing and saving gin configs. No other module parses gin."""

import contextlib
import dataclasses
import importlib
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gin
from gin import config_parser

from rnnt.config import registry
from rnnt.errors import UserError, did_you_mean
from rnnt.system import files

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SHIPPED = next(  # In a wheel, or beside the package in a checkout.
    folder for parent in (_PACKAGE, os.path.dirname(_PACKAGE)) if os.path.isdir(folder := f"{parent}/configs")
)
_NAME = re.compile(r"[A-Za-z_][\w./]*")


@dataclasses.dataclass(frozen=True, repr=False)
class _Symbol:
    """`@Name`, `@Name()` or `%NAME`, as written."""

    sign: str
    name: str
    call: bool = False

    def __repr__(self) -> str:
        return f"{self.sign}{self.name}{'()' * self.call}"


class _Symbols(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> _Symbol:
        return _Symbol("@", scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> _Symbol:
        return _Symbol("%", macro_name)


class _Binding(NamedTuple):
    value: Any
    origin: str


class _Import(NamedTuple):
    module: str
    origin: str


class Config:
    """Bindings, held apart from gin's global state so that several configs can live in one process.

    Args:
        gin_files: Read in order. Each is looked for from the working folder, on `search_path`, then among the
            shipped configs; an include is looked for beside its file first.
        overrides: `NAME=VALUE`, where a word or a path may go unquoted.
    """

    def __init__(self, gin_files: Iterable[str], overrides: Iterable[str] = (), search_path: Sequence[str] = ()):
        self._search_path = [*search_path, _SHIPPED, os.path.dirname(_SHIPPED)]
        self._imports: dict[str, _Import] = {}
        self._bindings: dict[str, _Binding] = {}
        for name in gin_files:
            self._read(self._find(os.fspath(name), [""], "--gin_file"), ())
        self._declared = [key for key in self._bindings if "." not in key]
        self._overridden = [self._override(text) for text in overrides]

    def for_inference(self) -> "Config":
        return self

    def text(self) -> str:
        """One gin file that needs no other."""
        lines = [*self._imports]
        for key in sorted(self._bindings, key=lambda key: ("." in key, key)):
            lines.append(f"{key} = {self._bindings[key].value!r}")
        return "\n".join(lines) + "\n"

    def values(self) -> dict[str, Any]:
        """Each binding's value, but for those that only pass a macro on."""
        return {
            key: binding.value
            for key, binding in sorted(self._bindings.items())
            if not (isinstance(binding.value, _Symbol) and binding.value.sign == "%")
        }

    def value(self, key: str) -> Any:
        """A binding's plain value, without building anything."""
        return self._expand(self._value(key))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within it gin holds these bindings and no others."""
        self._import_modules()
        gin.clear_config()
        try:
            gin.parse_config([*self._imports])  # For the operative config to list them.
            for key, binding in self._bindings.items():
                self._check(key, binding)
                gin.parse_config(f"{key} = {binding.value!r}")
            yield
        except TypeError as error:
            if "Gin had values bound for" not in str(error):
                raise
            raise UserError(f"The config lacks a binding: {error}\nStart it with: include 'base.gin'") from error
        finally:
            gin.clear_config()

    def refuse_unused(self) -> str:
        """Call it while active, once all is built. Returns the operative config."""
        operative = gin.operative_config_str()
        used = [_key(s) for s in _parse(operative, "gin") if isinstance(s, config_parser.BindingStatement)]
        for key in self._overridden:
            if key not in used:
                raise UserError(
                    f"Nothing that this command builds uses the override {key}.{did_you_mean(key, used)} "
                    "Correct it or leave it out."
                )
        return operative

    def settings(self, roots: Iterable[str] | None = None, ignoring: Sequence[str] = ()) -> dict[str, str]:
        """The bindings that `roots` lead to (by default all), with defaults filled in and macros spelt out.

        The macros in `ignoring` are left as names.
        """
        self._import_modules()
        found: dict[str, str] = {}
        pending = [key for key in self._bindings if "." in key] if roots is None else list(roots)
        while pending:
            if (key := pending.pop()) in found:
                continue
            value = self._expand(self._value(key), ignoring)
            found[key] = repr(value)
            for symbol in _symbols(value):
                if symbol.sign == "@":
                    name = _short(symbol.name)
                    pending += [f"{name}.{parameter}" for parameter in registry.defaults(name)]
        return found

    def _import_modules(self) -> None:
        """Registers the components of the config's own modules."""
        gin.enter_interactive_mode()  # A notebook's cell may register its class again.
        for module, origin in self._imports.values():
            try:
                importlib.import_module(module)
            except ImportError as error:
                cause = str(error).splitlines()[0]
                raise UserError(f"{origin}: {cause}. Install the module, or put it on PYTHONPATH.") from error

    def _value(self, key: str) -> Any:
        """What a binding holds, or else its unscoped twin, or else the parameter's default."""
        for candidate in (key, key.rpartition("/")[2]):
            if candidate in self._bindings:
                return self._bindings[candidate].value
        name, _, parameter = key.rpartition(".")
        default = registry.defaults(name).get(parameter) if name else None
        return default.__name__ if isinstance(default, type) else default

    def _expand(self, value: Any, ignoring: Sequence[str] = ()) -> Any:
        if isinstance(value, _Symbol) and value.sign == "%" and value.name in self._bindings.keys() - set(ignoring):
            return self._expand(self._bindings[value.name].value, ignoring)
        if isinstance(value, list | tuple):
            return [self._expand(item, ignoring) for item in value]
        if isinstance(value, dict):
            return {key: self._expand(item, ignoring) for key, item in value.items()}
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def _find(self, name: str, first: Sequence[str], origin: str) -> str:
        for folder in (*first, *self._search_path):
            path = files.resolve(name if files.is_remote(name) else os.path.join(folder, name))
            if files.exists(path) and not files.is_dir(path):
                return path
        raise UserError(
            f"{origin}: there is no config {name}.{did_you_mean(name, shipped_configs())} "
            "Correct the name, or add its folder with --gin_search_path."
        )

    def _read(self, path: str, including: tuple[str, ...]) -> None:
        if os.path.normpath(path) in including:
            raise UserError(f"{path} includes itself. Give it a name that differs from the file that it includes.")
        try:
            text = files.read_text(path)
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        for statement in _parse(text, path):
            origin = f"{path}, line {statement.location.line_num}"
            if isinstance(statement, config_parser.IncludeStatement):
                found = self._find(statement.filename, [os.path.dirname(path), ""], origin)
                self._read(found, (*including, os.path.normpath(path)))
            elif isinstance(statement, config_parser.ImportStatement):
                self._imports[statement.format()] = _Import(statement.module, origin)
            elif isinstance(statement, config_parser.BindingStatement):
                self._bindings[_key(statement)] = _Binding(statement.value, origin)

    def _override(self, text: str) -> str:
        origin = f"The override {text}"
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not _NAME.fullmatch(name):
            raise UserError(f"{origin} is not of the form NAME=VALUE.")
        try:
            statement, *others = _parse(text.strip(), origin)
        except UserError:
            if value.startswith(tuple("[({'\"@%")):
                raise
            statement, *others = _parse(f"{name} = {value!r}", origin)
        if others:
            raise UserError(f"{origin} holds several bindings. Give each its own flag.")
        key = _key(statement)
        if "." not in key and key not in self._declared and not self._mentions(key):
            raise UserError(f"{origin}: the config has no macro {key}.{did_you_mean(key, self._declared)}")
        if key in self._bindings:
            _check_kind(origin, statement.value, self._expand(self._bindings[key].value))
        self._bindings[key] = _Binding(statement.value, origin)
        return key

    def _mentions(self, macro: str) -> bool:
        return any(_Symbol("%", macro) in _symbols(binding.value) for binding in self._bindings.values())

    def _check(self, key: str, binding: _Binding) -> None:
        name, _, parameter = key.rpartition(".")
        symbols = list(_symbols(binding.value))
        for component in filter(None, [name, *(symbol.name for symbol in symbols if symbol.sign == "@")]):
            short = _short(component).rpartition("/")[2]
            if short not in (known := registry.registered_names()):
                raise UserError(
                    f"{binding.origin}: there is no component {short}.{did_you_mean(short, known)} "
                    "One of your own needs @gin.register, and an import in the config."
                )
        for macro in (symbol.name for symbol in symbols if symbol.sign == "%"):
            if macro not in self._bindings:
                raise UserError(f"{binding.origin}: nothing sets the macro {macro}. Pass --gin.{macro}=VALUE.")
        if name and parameter not in (parameters := registry.defaults(name)):
            hint = did_you_mean(parameter, parameters) or f" It has {', '.join(parameters) or 'none'}."
            raise UserError(f"{binding.origin}: {name} has no setting {parameter}.{hint}")
        if name:
            _check_kind(binding.origin, self._expand(binding.value), registry.defaults(name)[parameter])


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """A line for each of two configs' `settings` that differs."""
    keys = sorted(key for key in before.keys() & after.keys() if before[key] != after[key])
    return [f"{key}: {before[key]} -> {after[key]}" for key in keys]


def shipped_configs() -> list[str]:
    return [os.path.relpath(path, _SHIPPED) for path in files.glob(f"{_SHIPPED}/**/*.gin")]


def shipped_summary(name: str) -> str:
    """The comment on a shipped config's first line."""
    return files.read_text(os.path.join(_SHIPPED, name)).splitlines()[0].removeprefix("# ")


def _parse(text: str, source: str) -> list[Any]:
    try:
        return list(config_parser.ConfigParser(text, _Symbols()))
    except (SyntaxError, tokenize.TokenError) as error:
        cause, line = (error.msg, error.lineno) if isinstance(error, SyntaxError) else (error.args[0], error.args[1][0])
        place = f"{source}, line {line}" if "\n" in text else source
        raise UserError(f"{place}: {cause.splitlines()[0]} Write a Python literal, @Component or %MACRO.") from error


def _short(name: str) -> str:
    """`scope/module.Name` without its module."""
    scope, slash, selector = name.rpartition("/")
    return scope + slash + selector.rpartition(".")[2]


def _key(statement: config_parser.BindingStatement) -> str:
    name = _short(f"{statement.scope}/{statement.selector}".lstrip("/"))
    return f"{name}.{statement.arg_name}" if statement.arg_name else name


def _symbols(value: Any) -> Iterator[_Symbol]:
    if isinstance(value, _Symbol):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _symbols(item)


def _check_kind(origin: str, value: Any, usual: Any) -> None:
    """Catches a mistyped number or truth value, which the leave to omit quotes would turn into a word."""
    if isinstance(value, str) and isinstance(usual, int | float):
        expected = "True or False" if isinstance(usual, bool) else "a number"
        raise UserError(f"{origin}: {value!r} is a word, but {expected} belongs here.")
