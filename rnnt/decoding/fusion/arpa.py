"""The ARPA format of n-gram models, whose words are here the pieces of a tokenizer."""

import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rnnt.data.lines import lines_of_named_file
from rnnt.errors import UserError

START, END = "<s>", "</s>"
NEVER = -99.0
"""What the format writes for the logarithm of 0."""

Section = Mapping[tuple[str, ...], tuple[float, float]]
"""The n-grams of one order, each with the log10 of its probability and of its back-off weight."""

_COUNT = re.compile(r"ngram\s+(\d{1,9})\s*=\s*(\d{1,18})")
_MAX_ORDER = 100
_REBUILD = "Build the model with `rnnt lm`, from the run that you decode with."


class Ngrams(NamedTuple):
    """The N n-grams of one order, as read."""

    words: np.ndarray
    """[N, order] ids"""
    log_probs: np.ndarray
    """[N] in base 10"""
    backoffs: np.ndarray
    """[N] in base 10"""
    lines: np.ndarray
    """[N] where each stands in the file"""


def read_arpa(path: str, ids: Mapping[str, int]) -> list[Ngrams]:
    """The n-grams of each order, from 1 up. Each of the file's words must be among `ids`."""
    lines = lines_of_named_file(path)
    if not any(line == "\\data\\" for _, line in lines):
        raise UserError(f"{path} is not an ARPA file: it has no \\data\\ line. {_REBUILD}")
    counts = []
    number, line = _next(path, lines)
    while match := _COUNT.fullmatch(line):
        counts.append(int(match[2]))
        if len(counts) > _MAX_ORDER:
            raise UserError(f"{path}, line {number}: the order is over the limit of {_MAX_ORDER}. Build a lower one.")
        number, line = _next(path, lines)
    _expect(path, number, line, "\\1-grams:" if counts else "ngram 1=COUNT")
    sections = []
    for order, count in enumerate(counts, 1):
        sections.append(_read_section(path, lines, order, count, ids))
        _expect(path, *_next(path, lines), f"\\{order + 1}-grams:" if order < len(counts) else "\\end\\")
    return sections


def arpa_lines(sections: Sequence[Section]) -> Iterator[str]:
    yield "\\data\\\n"
    yield from (f"ngram {order}={len(section)}\n" for order, section in enumerate(sections, 1))
    for order, section in enumerate(sections, 1):
        yield f"\n\\{order}-grams:\n"
        for words, (log_prob, backoff) in sorted(section.items()):
            yield f"{log_prob:.6f}\t{' '.join(words)}" + f"\t{backoff:.6f}" * (order < len(sections)) + "\n"
    yield "\n\\end\\\n"


def _read_section(
    path: str, lines: Iterator[tuple[int, str]], order: int, count: int, ids: Mapping[str, int]
) -> Ngrams:
    words, log_probs, backoffs, numbers = array("i"), array("f"), array("f"), array("i")
    for _ in range(count):
        number, line = _next(path, lines)
        try:
            log_prob, backoff, pieces = _parse(line, order)
            words.extend([ids[piece] for piece in pieces])
        except ValueError as error:
            raise UserError(
                f"{path}, line {number}: expected one of the header's {count} {order}-grams, as a log-probability, "
                f"{order} words and perhaps a back-off weight, but found {line[:60]!r}. Correct the line or the header."
            ) from error
        except KeyError as error:
            raise UserError(
                f"{path}, line {number}: {error.args[0]!r} is not a token of this run. "
                f"A model over words, or over another run's tokens, cannot be used. {_REBUILD}"
            ) from error
        log_probs.append(log_prob)
        backoffs.append(backoff)
        numbers.append(number)
    weights = (np.maximum(column, np.float32(NEVER)) for column in (log_probs, backoffs))
    return Ngrams(np.reshape(words, (count, order)), next(weights), next(weights), np.asarray(numbers))


def _parse(line: str, order: int) -> tuple[float, float, list[str]]:
    fields = line.split()
    log_prob, backoff = float(fields[0]), float(fields.pop()) if len(fields) == order + 2 else 0.0
    if len(fields) != order + 1 or not (log_prob <= 0 and backoff <= -NEVER):
        raise ValueError(line)
    return log_prob, backoff, fields[1:]


def _next(path: str, lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    if (line := next(lines, None)) is None:
        raise UserError(f"{path} ends before its \\end\\ line, so it was cut short. Copy or build it again.")
    return line


def _expect(path: str, number: int, line: str, expected: str) -> None:
    if line != expected:
        raise UserError(
            f"{path}, line {number}: expected {expected}, but found {line[:60]!r}. Correct the line or the header."
        )
