"""The names that scripts and stored runs can depend on, a line each. `python -m tests.public_surface` prints them."""

import contextlib
import functools
import importlib
import inspect
import io
import re

from rnnt.config import registry
from rnnt.config.config import Config, shipped_configs
from rnnt.module import Module, named_weights
from rnnt.recipe import ModelRecipe, Recipe
from tests import support
from tests.inference import runs
from tools.make_api_page import public_modules, signature


def _members(name, cls):
    if hasattr(cls, "_fields"):
        yield f"{name}{signature(cls)}"
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("rnnt.") and base is not Module]
    for member, value in {key: x for base in [*ours, cls] for key, x in vars(base).items()}.items():
        if member in ("__init__", "__call__") or not member.startswith("_"):
            if isinstance(value, property):
                yield f"{name}.{member}"
            elif inspect.isroutine(value) and getattr(cls, member).__module__.startswith("rnnt."):
                yield f"{name}.{member}{signature(getattr(cls, member))}"


def python_names():
    classes = {}
    for module in public_modules():
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name + (signature(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value) and classes.setdefault(value, name) == name:
                yield from _members(name, value)


def flags():
    for command in support.COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            importlib.import_module(f"rnnt.{command}").main(["--help"])
        yield from (f"rnnt {command} {flag}" for flag in re.findall(r"(?:^  |, )(--\w+)", printed.getvalue(), re.M))


def gin_names():
    ours = (name for name in registry.registered_names() if registry.component(name).__module__.startswith("rnnt."))
    yield from (f"@{name}" for name in ours)
    yield from (f"%{macro}" for macro in Config(["base.gin"]).values() if "." not in macro)
    yield from (f"include {name!r}" for name in shipped_configs())


def weights():
    for family, overrides in runs.FAMILIES.items():
        with Config([support.DIGITS, "losses/pruned.gin"], [*runs.COMMON, *overrides]).active():
            objective = registry.build(Recipe).objective(model=registry.build(ModelRecipe).model(vocabulary=10))
        yield from (f"{family}: {name} {list(weight.shape)}" for name, weight in named_weights(objective).items())


@functools.cache
def lines():
    """Those that docs/api.md does not list."""
    public_modules()  # Importing registers their components.
    return [line for part in (flags, gin_names, weights) for line in sorted(set(part()))]


if __name__ == "__main__":
    print(*lines(), sep="\n")
