"""Swaps gin's global state, so that configs can nest and the program's own use of gin is left alone.

Gin has no public way to set its state aside, only to clear it. So this module rebinds gin's private globals.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import gin


class GinState:
    """One set of gin's bindings, imports, singletons and operative config. It starts empty and unlocked."""

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {
            "_CONFIG": {},
            "_IMPORTS": set(),
            "_OPERATIVE_CONFIG": {},
            "_SINGLETONS": {},
            "_CONFIG_IS_LOCKED": False,
        }

    @property
    def is_entered(self) -> bool:
        """Whether an `installed` block of this state is open, even if another is open within it."""
        return self in _stack

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Within the block gin reads and writes this state, starting outside any gin scope."""
        with _changing_the_stack():
            _stack.append(self)
        try:
            with gin.config_scope(None):
                yield
        finally:
            with _changing_the_stack():  # Blocks in different threads need not end in the order of a stack.
                del _stack[max(index for index, state in enumerate(_stack) if state is self)]


_stack = [GinState()]
"""Gin holds the last. The first is the program's own."""
_lock = threading.Lock()


@contextlib.contextmanager
def _changing_the_stack() -> Iterator[None]:
    with _lock:
        current = _stack[-1]._globals
        current.update({name: getattr(gin.config, name) for name in current})
        yield
        vars(gin.config).update(_stack[-1]._globals)
