"""Work on many files at once, with a progress bar."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = min(32, 2 * (os.cpu_count() or 1))  # Decoding and waiting for storage both release the interpreter's lock.


def blocks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def thread_map(function: Callable[[Item], Result], items: Iterable[Item], threads: int = THREADS) -> Iterator[Result]:
    """`map` on threads. It keeps the order, holds few items at a time, and drops waiting work after an error."""
    with ThreadPoolExecutor(threads) as pool:
        for block in blocks(items, 32 * threads):
            yield from pool.map(function, block)


def progress(items: Iterable[Item], description: str, unit: str, total: int | None = None) -> Iterable[Item]:
    """Shows a bar on standard error, if that is a terminal and the work takes a while."""
    return tqdm(items, description, total, leave=False, unit=f" {unit}", disable=None, delay=0.5, dynamic_ncols=True)
