"""Building a component with values that only its owner knows."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Component = TypeVar("Component")


def build_with(make: Callable[..., Component], *, always: dict[str, Any] | None = None, **offered: Any) -> Component:
    """Calls a class or a function with the keywords in `always`, and those of `offered` that it has a parameter for."""
    wanted = inspect.signature(make.__init__ if isinstance(make, type) else make).parameters  # type: ignore[misc]
    return make(**(always or {}), **{name: value for name, value in offered.items() if name in wanted})
