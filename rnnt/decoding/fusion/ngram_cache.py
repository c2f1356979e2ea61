"""Large n-gram models as arrays in the user's cache folder, so that each ARPA file is parsed once."""

import hashlib
import logging
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rnnt.system import files

_log = logging.getLogger(__name__)

_LAYOUT = 1  # Raise it when an array changes its meaning.
_SMALLEST_CACHED_BYTES = 2_000_000

Arrays = Mapping[str, np.ndarray]


def cached(path: str, pieces: Sequence[str], build: Callable[[], Arrays]) -> Arrays:
    """Returns what `build` makes of a file for a vocabulary. It is kept until the file's size or time changes."""
    source = files.resolve(path)
    try:
        stamp = files.stat(source)
    except OSError:  # A pipe cannot be cached, and `build` says what is wrong with anything else.
        return build()
    if stamp[0] < _SMALLEST_CACHED_BYTES:
        return build()
    name = hashlib.sha256(ascii((_LAYOUT, files.real_path(source), list(pieces))).encode()).hexdigest()[:32]
    cache = files.cache_path("ngrams", f"{name}.npz")
    if (arrays := _read(cache, stamp)) is None:
        _write(cache, stamp, arrays := build())
    return arrays


def _read(cache: str, stamp: tuple[int, int]) -> Arrays | None:
    if not files.exists(cache):
        return None
    try:
        with files.open_binary(cache) as file, np.load(file) as stored:  # Its checksums are tested on reading.
            return dict(stored) if tuple(stored["stamp"]) == stamp else None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        _log.warning("The cache %s cannot be read (%s), so the language model is parsed again.", cache, error)
        return None


def _write(cache: str, stamp: tuple[int, int], arrays: Arrays) -> None:
    try:
        files.make_dirs(os.path.dirname(cache))
        with files.replacing(cache) as file:
            np.savez(file, stamp=np.array(stamp), **arrays)  # type: ignore[arg-type]
    except OSError as error:
        _log.warning("The language model is not cached (%s). Set XDG_CACHE_HOME to a writable folder.", error)
