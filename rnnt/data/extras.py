"""Turns a corpus's extra columns into the arrays of `Batch.extras`."""

import logging
from collections.abc import Sequence

import numpy as np

from rnnt.data.corpus import Corpus
from rnnt.data.sources.columns import SPEAKER
from rnnt.data.sources.rows import is_number, is_plain_number, may_be_thousands
from rnnt.errors import UserError

_log = logging.getLogger(__name__)


def encode_extras(corpus: Corpus, columns: Sequence[str]) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """Encodes numbers as they are, even in quotes, and text as class indices.

    Args:
        corpus: N utterances, each with all of `columns` in its `extras`.
        columns: The names to encode.

    Returns:
        For each column, [N] float32 numbers or [N] int32 indices. And for each text column, its sorted distinct
        values, which the indices point into.

    Raises:
        UserError: If a column holds both numbers and text.
    """
    arrays, classes = {}, {}
    for name in columns:
        values = [utterance.extras[name] for utterance in corpus]
        if name != SPEAKER and all(map(_is_quantity, values)):
            values = [float(value.replace(",", ".")) if isinstance(value, str) else value for value in values]
        is_text = np.array([isinstance(value, str) for value in values])
        if not is_text.any():
            arrays[name] = np.array(values, np.float32)
        elif is_text.all():
            classes[name] = sorted(set(values))
            indices = {value: index for index, value in enumerate(classes[name])}
            arrays[name] = np.array([indices[value] for value in values], np.int32)
            _warn_of_numbers_in_text(name, classes[name])
        else:
            number, text = corpus[int(is_text.argmin())], corpus[int(is_text.argmax())]
            raise UserError(
                f"The extra column {name!r} is the number {number.extras[name]} at {number.origin}, but the text "
                f"{text.extras[name]!r:.60} at {text.origin}. Make it all numbers or all text."
            )
    return arrays, classes


def _is_quantity(value: object) -> bool:
    """Whether a value is a number, in quotes or not."""
    if not isinstance(value, str):
        return True
    return is_plain_number(value) and not may_be_thousands(value) and abs(float(value.replace(",", "."))) < 1e38


def _warn_of_numbers_in_text(name: str, values: list[str]) -> None:
    """One "n/a" in a table's column of weights would turn them into classes."""
    if name != SPEAKER and (number := next(filter(is_number, values), None)):
        word = next((value for value in values if not is_number(value)), None)
        _log.warning(
            "The extra column %r is text%s, so even %r becomes a class index. For numbers, write each as a plain one.",
            name, f" such as {word!r:.60}" if word else "", number,
        )  # fmt: skip
