"""Prints docs/api.md: each name that an `__all__` lists, with its signature and the first paragraph of its docstring.

python -m tools.make_api_page > docs/api.md
"""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import rnnt

_HEAD = """\
# API reference

What this page lists is public, as are the commands' flags and the gin names that `rnnt list` prints. Everything else
may change in any release. The page is generated from the docstrings; `help()` adds the arguments, shapes and errors. A
method is listed under the class that first declares it."""

_MADE_BY_A_METHOD = ("Recognizer", "Runner", "Stream")
"""Their constructors take internal objects."""


def public_modules() -> list[ModuleType]:
    """Returns the modules that have an `__all__`."""
    names = ["rnnt", *(each.name for each in pkgutil.walk_packages(rnnt.__path__, "rnnt."))]
    modules = [importlib.import_module(name) for name in names]
    return [module for module in modules if hasattr(module, "__all__")]


def signature(function: Any) -> str:
    """Returns the parameters and defaults of a function or a class, without annotations."""
    declared = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in declared.parameters.values() if each.name != "self"]
    text = str(declared.replace(parameters=parameters, return_annotation=declared.empty))
    return re.sub(r"<(?:class '|function )(?:\w+\.)*(\w+)[^>]*>", r"\1", text)


def page() -> str:
    lines = [_HEAD]
    listed: set[int] = set()
    for module in public_modules():
        lines.append(f"\n## `{module.__name__}`\n")
        for name in module.__all__:
            value = getattr(module, name)
            if id(value) in listed:
                lines.append(f"- `{name}`, as above.")
            elif inspect.isclass(value):
                lines += _class_lines(name, value)
            elif inspect.isfunction(value):
                lines.append(f"- `{name}{signature(value)}`: {_summary(value)}")
            else:
                lines.append(f"- `{name}`")
            listed.add(id(value))
    return "\n".join(lines) + "\n"


def _class_lines(name: str, cls: type) -> Iterator[str]:
    constructor = cls.__new__ if issubclass(cls, tuple) else cls.__init__  # type: ignore[misc]
    is_constructed = inspect.isfunction(constructor) and name not in _MADE_BY_A_METHOD
    if is_constructed and not getattr(cls, "_is_protocol", False):
        name += signature(cls if issubclass(cls, tuple) else constructor)
    yield f"- `{name}`: {_summary(cls)}"
    _, _, documented = inspect.cleandoc(cls.__doc__ or "").partition("\nAttributes:\n")
    attributes = re.findall(r"^    (\w+):", documented.partition("\n\n")[0], re.MULTILINE)
    if attributes := [each for each in attributes if not re.search(rf"\b{each}\b", name)]:
        yield "  - Attributes: " + ", ".join(f"`{each}`" for each in attributes)
    ours = [base for base in cls.__mro__[1:] if base.__module__.startswith("rnnt.")]
    for member, value in vars(cls).items():
        is_private = member.startswith("_") and member != "__call__"
        if is_private or any(member in vars(base) for base in ours):
            continue
        if isinstance(value, property):
            yield f"  - `{member}`: {_summary(value)}".rstrip(": ")
        elif isinstance(value, staticmethod | classmethod) or inspect.isfunction(value):
            method = getattr(cls, member)
            yield f"  - `{member}{signature(method)}`: {_summary(method)}".rstrip(": ")


def _summary(value: Any) -> str:
    first_paragraph = inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0]
    return " ".join(first_paragraph.split())


if __name__ == "__main__":
    print(page(), end="")
