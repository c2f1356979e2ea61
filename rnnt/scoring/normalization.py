"""The form in which a hypothesis and its reference are compared."""

from collections.abc import Callable, Iterable

from rnnt.data.text import TextNormalizer, is_pretrained
from rnnt.data.tokenizers import Tokenizer
from rnnt.errors import UserError

Normalizer = Callable[[str], str]

DESCRIPTIONS = {
    "model": "as the model's training transcripts were",
    "basic": "without case and punctuation",
    "english": "by Whisper's English normaliser",
    "none": "not at all",
}
"""The choices of `--normalize`, each with how it normalises texts."""

# An unknown token is decoded as U+2047, which is punctuation to a normaliser. A private character keeps it an error.
_UNKNOWN_TEXT, _STAND_IN = "\u2047", "\U000f0000"
_SENTENCE_MARKS = ".,!?。，、！？،؟।"


def default_normalization(tokenizer: Tokenizer, model_normalizer: Normalizer, references: Iterable[str]) -> str:
    """Chooses "model", unless the model's capitals and punctuation cannot be expected of the references: then "basic".

    That is so for a pretrained model, which has a style of its own, for a model that writes both cases while the
    references have one, and for one that punctuates sentences while they do not.
    """
    if is_pretrained(tokenizer):
        return "basic"
    letters = "".join(piece for piece in tokenizer.pieces if not piece.startswith("<"))
    text = " ".join(references)
    adds_capitals = model_normalizer("aA") == "aA" and _has_both_cases(letters) and not _has_both_cases(text)
    marks = [
        mark for mark in _SENTENCE_MARKS if mark in letters and model_normalizer(f"a{mark}") != model_normalizer("a")
    ]
    adds_marks = bool(marks) and not any(mark in text for mark in _SENTENCE_MARKS)
    return "basic" if adds_capitals or adds_marks else "model"


def scoring_normalizer(name: str, model_normalizer: Normalizer) -> Normalizer:
    """Returns the function that hypotheses and references alike go through before they are compared.

    Args:
        name: One of `DESCRIPTIONS`.
        model_normalizer: The model's `ModelRecipe.normalizer`.

    Raises:
        UserError: If `name` is none of them.
    """
    normalize = _normalizer(name, model_normalizer)
    return lambda text: " ".join(
        normalize(text.replace(_UNKNOWN_TEXT, _STAND_IN)).replace(_STAND_IN, _UNKNOWN_TEXT).split()
    )


def _normalizer(name: str, model_normalizer: Normalizer) -> Normalizer:
    match name:
        case "model":
            return model_normalizer
        case "basic":
            return TextNormalizer()
        case "english":
            from whisper_normalizer.english import EnglishTextNormalizer

            return EnglishTextNormalizer()
        case "none":
            return str
    raise UserError(f"--normalize is {name!r}. Choose one of {', '.join(DESCRIPTIONS)}.")


def _has_both_cases(text: str) -> bool:
    return text != text.lower() and text != text.upper()
