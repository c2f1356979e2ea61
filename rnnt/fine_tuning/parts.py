"""Parts of a model: the starts of weights' names, by which settings choose weights."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from rnnt.errors import UserError

Value = TypeVar("Value")


def by_part(named: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the same values under the names that settings use, which lack an objective's `model/`."""
    return {name.removeprefix("model/"): value for name, value in named.items()}


def within(part: str, name: str) -> bool:
    """Says whether a weight or a layer belongs to a part, in which `*` stands for any text."""
    return fnmatch.fnmatchcase(f"{name}/", f"{part.rstrip('/')}/*")


def select(setting: str, parts: Sequence[str], names: Collection[str], where: str) -> list[str]:
    """Returns the `names` within any of the `parts`.

    Args:
        setting: The attribute of `FineTuning` that names the parts, for the error message.
        where: What the names are of, likewise.

    Raises:
        UserError: If a part holds none of the names.
    """
    for part in parts:
        if not any(within(part, name) for name in names):
            known = max(
                (start for name in names for start in _starts(name) if within(start, part)), key=len, default=""
            )
            depth = known.count("/") + 1 if known else 0
            choices = dict.fromkeys(_starts(name)[depth] for name in names if name.startswith(f"{known}/".lstrip("/")))
            raise UserError(
                f"FineTuning.{setting} names {part!r}, which is not a part of {where}. "
                f"Choose from {', '.join(choices) or known}."
            )
    return [name for name in names if any(within(part, name) for part in parts)]


def whole_parts(names: Collection[str], among: Collection[str]) -> list[str]:
    """Returns the shortest starts of `names` under which nothing else of `among` lies."""
    mixed = {start for other in among if other not in names for start in _starts(other)}
    return list(dict.fromkeys(next(start for start in _starts(name) if start not in mixed) for name in names))


def _starts(name: str) -> list[str]:
    """`a/b/c` to `a`, `a/b` and `a/b/c`."""
    steps = name.split("/")
    return ["/".join(steps[:count]) for count in range(1, len(steps) + 1)]
