"""Finds utterances that are listed twice, and gives each of the others an id of its own."""

import os
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.problems import Problem


def distinct_corpus(utterances: Iterable[tuple[int, Utterance]], problems: list[Problem]) -> tuple[Corpus, np.ndarray]:
    """Collects utterances, each given with the number of its file, and adds their duplicates to `problems`.

    The same audio twice is a duplicate, and so is an id that one file gives twice. An empty id is made from the name
    of the audio file. Ids that clash only because of that, or across files, are told apart as "a", "a~2", "a~3".

    Returns:
        The corpus, and [N] the file number of each of its utterances.
    """
    # Only hashes are kept for every row. The few rows whose hashes meet are then compared in full.
    file_numbers, given, id_hashes, audio_hashes = array("i"), array("b"), array("q"), array("q")

    def named() -> Iterator[Utterance]:
        for file_number, utterance in utterances:
            file_numbers.append(file_number)
            given.append(bool(utterance.id))
            result = utterance if utterance.id else Utterance(_make_id(utterance), *utterance[1:])
            id_hashes.append(hash(result.id))
            audio_hashes.append(hash(_listed_audio(result)))
            yield result

    corpus = Corpus(named())
    distinct = np.ones(len(corpus), bool)
    for row, first in _repeats(_clashing(audio_hashes), lambda row: _listed_audio(corpus[row])):
        distinct[row] = False
        problems.append(_duplicate(corpus[row], f"this audio of {corpus[row].audio_filepath}", corpus[first]))
    clashing = [row for row in _clashing(id_hashes) if distinct[row]]
    for row, first in _repeats((r for r in clashing if given[r]), lambda row: (file_numbers[row], corpus[row].id)):
        distinct[row] = False
        problems.append(_duplicate(corpus[row], f"the id {corpus[row].id!r}", corpus[first]))
    if new_ids := _tell_apart(corpus, [row for row in clashing if distinct[row]]):
        corpus = Corpus(u._replace(id=new_ids[row]) if row in new_ids else u for row, u in enumerate(corpus))
    return corpus.select(distinct), np.asarray(file_numbers)[distinct]


def _listed_audio(utterance: Utterance) -> Hashable:
    """Two rows that hold equal samples are no duplicates, just as two equal files are none."""
    return utterance.origin if utterance.row_audio else utterance.audio_key


def _make_id(utterance: Utterance) -> str:
    name = os.path.splitext(utterance.audio_filepath.rpartition("/")[2])[0]
    start = f"-{utterance.offset:.3f}" if utterance.offset else ""
    return name + start + ("" if utterance.channel is None else f"-ch{utterance.channel}")


def _clashing(hashes: "array[int]") -> list[int]:
    """The rows whose hash is also another row's, in order."""
    values = np.asarray(hashes)
    ordered = np.sort(values)
    return np.flatnonzero(np.isin(values, ordered[1:][ordered[1:] == ordered[:-1]])).tolist()


def _repeats(rows: Iterable[int], key: Callable[[int], Hashable]) -> Iterator[tuple[int, int]]:
    """Each row whose key an earlier row has, and the first such row."""
    firsts: dict[Hashable, int] = {}
    return ((row, first) for row in rows if (first := firsts.setdefault(key(row), row)) != row)


def _duplicate(utterance: Utterance, what: str, first: Utterance) -> Problem:
    return Problem(utterance.origin, "duplicate", f"{what} is already listed at {first.origin}.")


def _tell_apart(corpus: Corpus, rows: list[int]) -> dict[int, str]:
    """A new id for each of `rows` whose id an earlier one has."""
    taken = set(corpus.ids()) if rows else set()
    suffixes: dict[str, int] = {}
    new_ids = {}
    for row, _ in _repeats(rows, lambda row: corpus[row].id):
        name = new_id = corpus[row].id
        while new_id in taken:
            suffixes[name] = suffixes.get(name, 1) + 1
            new_id = f"{name}~{suffixes[name]}"
        new_ids[row] = new_id
    return new_ids
