"""Tells training, development and test data apart by their names, so that they are never merged unasked."""

import functools
import re
from collections.abc import Iterable

_KINDS = {
    "train": "train training trainset",
    "dev": "dev devel development devset val valid validation",
    "test": "test testing testset eval evaluation",
}
_KIND_OF = {word: kind for kind, words in _KINDS.items() for word in words.split()}


@functools.lru_cache(maxsize=1024)
def split_kind(name: str) -> str | None:
    """Which of "train", "dev" and "test" a name such as "train-clean-100" says, if any."""
    return next(filter(None, map(_KIND_OF.get, re.findall(r"[^\W\d_]+", name.lower()))), None)


def mixes_splits(names: Iterable[str]) -> bool:
    """Whether the names say more than one kind of split."""
    return len(set(map(split_kind, names)) - {None}) > 1
