"""Text normalisation, the same for training and for scoring."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

import gin

from rnnt.data.tokenizers import HuggingFaceTokenizer, Tokenizer
from rnnt.errors import UserError

__all__ = ["TextNormalizer"]

_GAP = "\0"  # Stands where punctuation was, until its neighbours decide whether a space is due.
_APOSTROPHES = "'\u2019\u2018`"
_JOINERS = "\u200c\u200d"  # Invisible, but part of the spelling in Persian and in Indic scripts.
_UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\u1780-\u17ff"  # Myanmar, Khmer
    "\u3005-\u3007\u3040-\u30ff\uff66-\uff9f"  # Kana and iteration marks
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)
_TIBETAN_SYLLABLE_MARK = "\u0f0b"  # Punctuation to Unicode, but spelling to a reader.
_LOOSE_APOSTROPHE = re.compile(rf"'(?:(?![^\s{_GAP}'])|(?<![^\s{_GAP}']'))")
_UNSPACED_GAP = re.compile(rf"(?<=[{_UNSPACED}]){_GAP}+|{_GAP}+(?=[{_UNSPACED}])")


class _Replacements(dict[int, str | None]):
    """A table for `str.translate` that classifies each character the first time it is seen."""

    def __init__(self, remove_punctuation: bool, keep: str) -> None:
        super().__init__({ord(character): character for character in keep + _JOINERS + _TIBETAN_SYLLABLE_MARK})
        self._remove_punctuation = remove_punctuation

    def __missing__(self, code: int) -> str | None:
        self[code] = self._replace(chr(code))
        return self[code]

    def _replace(self, character: str) -> str | None:
        category = unicodedata.category(character)
        if category == "Cf":
            return None
        if category == "Cc" or character.isspace():
            return " "
        if self._remove_punctuation and character in _APOSTROPHES:
            return "'"
        return _GAP if self._remove_punctuation and category.startswith("P") else character


@gin.register
class TextNormalizer:
    """Brings a transcript to the form that a model learns and is scored on.

    Letters, digits, symbols and combining marks always stay. Invisible formatting characters go, and each run of
    white space becomes one space.

    Args:
        form: "NFKC", "NFC", "NFKD", "NFD", or None to leave the code points alone.
        case: "lower", "upper" or "keep".
        punctuation: "remove" or "keep". A removed mark separates words, except in scripts written without spaces.
            An apostrophe inside a word stays, as U+0027.
        keep: Punctuation to keep all the same, such as "-" or "<>[]".

    Raises:
        UserError: If `form`, `case` or `punctuation` is none of its choices.
    """

    def __init__(
        self,
        form: Literal["NFKC", "NFC", "NFKD", "NFD"] | None = "NFKC",
        case: Literal["lower", "upper", "keep"] = "lower",
        punctuation: Literal["remove", "keep"] = "remove",
        keep: str = "",
    ) -> None:
        _check_choice("form", form, ["NFKC", "NFC", "NFKD", "NFD", None])
        _check_choice("case", case, ["lower", "upper", "keep"])
        _check_choice("punctuation", punctuation, ["remove", "keep"])
        self._form = form
        self._case = case
        self._trim_apostrophes = punctuation == "remove" and "'" not in keep
        self._replacements = _Replacements(punctuation == "remove", keep)

    def __call__(self, text: str) -> str:
        """Returns `text` normalised."""
        # People type an acute accent for an apostrophe, and NFKC would turn it into a space and a combining mark.
        text = self._compose(text.replace("\u00b4", "'") if self._trim_apostrophes else text)
        text = self._change_case(text).translate(self._replacements)
        if self._trim_apostrophes and "'" in text:
            text = _LOOSE_APOSTROPHE.sub(_GAP, text)
        if _GAP in text and not text.isascii():
            text = _UNSPACED_GAP.sub("", text)
        text = text.replace(_GAP, " ")
        return self._compose(" ".join(text.split()) if "  " in text else text.strip())

    def _compose(self, text: str) -> str:
        return text if self._form is None else unicodedata.normalize(self._form, text)

    def _change_case(self, text: str) -> str:
        if self._case == "lower":
            return text.replace("\u0130", "i").lower()  # Python would give the Turkish dotted I a second dot.
        return text.upper() if self._case == "upper" else text


def is_pretrained(tokenizer: Tokenizer) -> bool:
    """Whether a vocabulary is a pretrained model's, as it still is after converting, fine-tuning and exporting."""
    return isinstance(tokenizer, HuggingFaceTokenizer)


def _check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise UserError(f"TextNormalizer.{name} is {value!r}. Set it to one of {', '.join(map(repr, choices))}.")
