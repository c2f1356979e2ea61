"""From what TRAIN_DATA or `--data` names to a checked corpus."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.problems import Problem, refuse_or_skip
from rnnt.data.sources.cache import Cache
from rnnt.data.sources.checks import RowChecker
from rnnt.data.sources.duplicates import distinct_corpus
from rnnt.data.sources.formats import read_rows
from rnnt.data.sources.locate import absolute
from rnnt.errors import UserError
from rnnt.system import files, parallel

Path: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = Path | Sequence[Path] | Sequence[tuple[Path, float]]


def load_corpus(source: Source, *, audio_root: Path | None = None, skip_bad: bool = False) -> Corpus:
    """Reads a corpus in any known format, and runs the checks that decode no audio.

    Args:
        source: A path or glob, a list of them, or a list of (path, weight) pairs. A weight is that source's share of
            the utterances that an epoch draws, whatever its size.
        audio_root: Where the audio is, if the paths in the source miss it.
        skip_bad: Whether to log, count and leave out bad rows, rather than raise.

    Raises:
        UserError: The source cannot be read, has bad rows, or has no good ones.
    """
    corpus, problems = scan_corpus(source, audio_root)
    refuse_or_skip(problems, skip_bad)
    require_utterances(corpus, source)
    return corpus


def scan_corpus(source: Source, audio_root: Path | None = None) -> tuple[Corpus, list[Problem]]:
    """The good rows of a source, and what is wrong with each of the others."""
    patterns, weights = _parse(source)
    root = None if audio_root is None else files.resolve(audio_root)
    if root is not None and not files.is_dir(root):
        raise UserError(f"--audio_root is {root}, which is not a folder.")
    groups = [_expand(pattern) for pattern in patterns]
    problems: list[Problem] = []
    utterances = parallel.progress(_utterances(patterns, groups, root, problems), "Reading", "rows")
    corpus, file_numbers = distinct_corpus(utterances, problems)
    if weights:
        source_of_file = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        corpus = corpus.with_repeats(_repeats(source_of_file[file_numbers], weights))
    return corpus, problems


def require_utterances(corpus: Corpus, source: Source) -> None:
    if not corpus:
        raise UserError(f"No usable utterance is left in {', '.join(_parse(source)[0])}. Correct its rows.")


def _parse(source: Source) -> tuple[list[str], list[float]]:
    """The patterns in a source, and their weights if it has any."""
    items: list = list(source) if isinstance(source, list | tuple) else [source]
    if items and all(_is_path(item) for item in items):
        return [files.resolve(item) for item in items], []
    if not items or not all(isinstance(item, list | tuple) and len(item) == 2 and _is_path(item[0]) for item in items):
        raise UserError(f"A corpus is a path, a list of paths or a list of (path, weight) pairs, not {source!r}.")
    for path, weight in items:
        if not isinstance(weight, int | float) or not 0 < weight < math.inf:
            raise UserError(f"The weight of {path} is {weight!r}. Give a number above 0.")
    return [files.resolve(path) for path, _ in items], [weight for _, weight in items]


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and item != ""


def _expand(pattern: str) -> list[str]:
    if pattern.lower().startswith(("http://", "https://", "ftp://")):
        raise UserError(f"{pattern} is a URL. Download the corpus, and give its path.")
    if files.exists(pattern):
        return [pattern]
    if not any(character in pattern for character in "*?["):
        raise UserError(f"{absolute(pattern)} does not exist. Give the path of a manifest or of a corpus folder.")
    if paths := files.glob(pattern):
        return paths
    raise UserError(f"Nothing matches {absolute(pattern)}. Correct the pattern.")


def _utterances(
    patterns: list[str], groups: list[list[str]], audio_root: str | None, problems: list[Problem]
) -> Iterator[tuple[int, Utterance]]:
    """Each good row with the number of its file. Bad rows go to `problems`."""
    file_numbers = itertools.count()
    for pattern, paths in zip(patterns, groups, strict=True):
        with Cache("durations", absolute(pattern)) as durations:
            for path, file_number in zip(paths, file_numbers, strict=False):
                for result in _check_file(path, audio_root, durations):
                    if isinstance(result, Problem):
                        problems.append(result)
                    else:
                        yield file_number, result


def _check_file(path: str, audio_root: str | None, durations: Cache) -> Iterator[Utterance | Problem]:
    folder = path if files.is_dir(path) else os.path.dirname(path)
    try:
        results = RowChecker(folder, audio_root, durations).check(read_rows(path))
        first = next(results, None)
        if first is None:
            raise UserError(f"{path} lists no utterances. Fill it, or leave it out.")
        yield first
        yield from results
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read: {error.strerror or error}.") from error


def _repeats(sources: np.ndarray, weights: list[float]) -> np.ndarray:
    """[N] draws an epoch, such that each source gets its share of N draws in all."""
    counts = np.bincount(sources, minlength=len(weights))
    total = math.fsum(weight for weight, count in zip(weights, counts, strict=True) if count)
    return np.asarray(weights)[sources] * len(sources) / (total * counts[sources])
