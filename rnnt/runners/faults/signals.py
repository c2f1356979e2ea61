"""Signals that ask training to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextlib.contextmanager
def stop_signals() -> Iterator[list[str]]:
    """Yields a list that collects the names of stop signals. A second Ctrl-C raises `KeyboardInterrupt`.

    TensorFlow's `PreemptionCheckpointHandler` is no choice here: it asks a cloud metadata server where it runs.
    """
    received: list[str] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and "SIGINT" in received:
            raise KeyboardInterrupt
        received.append(signal.Signals(number).name)

    with _handling(_SIGNALS, note):
        yield received


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C until the block has ended."""
    held: list[int] = []
    try:
        with _handling([signal.SIGINT], lambda number, frame: held.append(number)):
            yield
    finally:
        for number in held:
            signal.raise_signal(number)


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Only the main thread gets signals, so on any other there is nothing to handle."""
    handled = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
