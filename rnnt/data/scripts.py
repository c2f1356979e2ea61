"""What a word is in each writing system, for scoring and for timing."""

import unicodedata

import regex

HAN = "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
KANA = "\u3040-\u30ff\u31f0-\u31ff\uff66-\uff9f"
THAI = "\u0e00-\u0e7f"
_TIBETAN = "\u0f00-\u0fff"
UNSPACED = f"{HAN}{KANA}{THAI}\u0e80-\u0eff{_TIBETAN}\u1000-\u109f\u1780-\u17ff"  # With Lao, Myanmar and Khmer.
"""The scripts that put no spaces between words, as the inside of a character class."""

# Not all of Unicode's "other punctuation": people pronounce % and &, and U+2047 stands for an unknown token.
_MARKS = ".,;:!?\"'¿¡…·。，、；：！？・،؛؟।։።။។"
_BRACKETS_QUOTES_AND_DASHES = ("Ps", "Pe", "Pi", "Pf", "Pd")
_OPENING = r"[¿¡\p{Ps}\p{Pi}]"
# The replacement character stands for the first bytes of one that a stream's next token completes.
_CLOSING = rf"[{_MARKS}\p{{Pe}}\p{{Pf}}\p{{Pd}}\ufffd]"
_ANY_UNSPACED = regex.compile(f"[{UNSPACED}]")
_SPACE_BESIDE_UNSPACED = regex.compile(f" (?=[{UNSPACED}])|(?<=[{UNSPACED}]) ")
_UNIT = regex.compile(
    rf"""(?:{_OPENING}|{_CLOSING})*+
    (?: [\u0f40-\u0fbc]+ [\u0f0b-\u0f14]*           # A Tibetan syllable.
      | (?=[{UNSPACED}\u2047]) \X                   # A character with its marks.
      | (?:(?!{_OPENING})[^{UNSPACED}\u2047])+      # A word or a number in another script.
    )? (?:(?!{_OPENING}){_CLOSING})*+""",
    regex.VERBOSE,
)


def split_words(text: str) -> list[str]:
    """Splits a text into the units that errors are counted in, and that times are given for.

    They are what spaces separate. In a script without spaces each character is one, with its combining marks and its
    punctuation, while the Latin words and the numbers among them stay whole.
    """
    if not has_unspaced(text):
        return text.split()
    return [unit for word in text.split() for unit in (_UNIT.findall(word) if has_unspaced(word) else [word]) if unit]


def has_unspaced(text: str) -> bool:
    """Whether any of `text` is in a script that puts no spaces between words."""
    return not text.isascii() and _ANY_UNSPACED.search(text) is not None


def without_optional_spaces(text: str) -> str:
    """Removes the spaces beside scripts that need none, where writers and corpora differ."""
    return text if text.isascii() else _SPACE_BESIDE_UNSPACED.sub("", text)


def is_punctuation(text: str) -> bool:
    """Whether `text` has nothing in it that is pronounced."""
    return all(mark in _MARKS or unicodedata.category(mark) in _BRACKETS_QUOTES_AND_DASHES for mark in text)


def opens(marks: str) -> bool:
    """Whether punctuation belongs to the word after it."""
    return regex.match(_OPENING, marks) is not None
