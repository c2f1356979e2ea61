"""Word boundaries, kept in the user's cache folder under a hash of the very samples and words that gave them."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence

import numpy as np

from rnnt.system import files

_log = logging.getLogger(__name__)
_VERSION = 1  # Raise it when the same input may be aligned differently.

Spans = list[np.ndarray | None]
"""For each clip, the [words, 2] frames that `align_words` gives, or None."""


def cached_spans(
    clips: Sequence[np.ndarray], transcripts: Sequence[Sequence[str]], sample_rate: int, align: Callable[[], Spans]
) -> Spans:
    """Returns what `align` gave for these clips and transcripts before, or else calls it and stores the result."""
    digest = hashlib.sha256(json.dumps([_VERSION, sample_rate, transcripts, list(map(len, clips))]).encode())
    for samples in clips:
        digest.update(samples.tobytes())
    path = files.cache_path("splicing", f"{digest.hexdigest()[:32]}.json")
    try:
        stored = zip(files.read_json(path), transcripts, strict=True)
        return [None if spans is None else np.array(spans, int).reshape(len(words), 2) for spans, words in stored]
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, TypeError, ValueError) as error:
        _log.warning("The cache %s cannot be read (%s), so the words are found again.", path, error)
    found = align()
    try:
        files.make_dirs(os.path.dirname(path))
        files.write(path, json.dumps([None if spans is None else spans.tolist() for spans in found]))
    except OSError as error:
        _log.warning("Word boundaries are not cached (%s). Set XDG_CACHE_HOME to a writable folder.", error)
    return found
