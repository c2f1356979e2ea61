"""Keeps TensorFlow's import quiet: it announces oneDNN before it has read TF_CPP_MIN_LOG_LEVEL."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_NOTICES = re.compile(rb"^(WARNING: All log messages before absl|I\d{4} \S+ +\d+ \S+:\d+\]).*\n", re.MULTILINE)


def install() -> None:
    """Has the import of TensorFlow, whenever it comes, drop its notices. Anything else that it prints is passed on."""
    if "tensorflow" not in sys.modules and not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "tensorflow":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _without_notices():
            super().exec_module(module)


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    with tempfile.TemporaryFile() as caught, open(os.dup(2), "wb") as original:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
            caught.seek(0)
            original.write(_NOTICES.sub(b"", caught.read()))
