"""The names and units that the columns of a start, an end or a duration go by."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

SAMPLES = 0.0
"""The `seconds` of a column that counts the samples of its audio."""

_ROLES = {
    "offset": "offset start begin beginning onset tmin xmin stime",
    "end": "end stop finish tmax xmax etime",
    "duration": "duration dur length len",
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words.split()}
_ONLY_IN_PAIRS = {"from": "to", "in": "out", "t0": "t1"}  # Alone, each is as likely a language or a telephone number.
_ROLE_OF |= dict.fromkeys(_ONLY_IN_PAIRS, "offset") | dict.fromkeys(_ONLY_IN_PAIRS.values(), "end")
_UNITS = {
    "s|secs?|seconds?|h*mmss(?:ms)?": 1.0,
    "ms|msecs?|millis|millisecs?|milliseconds?": 1e-3,
    "cs|centiseconds?": 1e-2,
    "us|µs|μs|microseconds?": 1e-6,
    "mins?|minutes?": 60.0,
    "samples?": SAMPLES,
    "frames?|idx|index": None,
}
_NAME = re.compile(
    r"(?:(?:segment|seg|utterance|utt|clip|audio|speech|sentence)?(?:timestamp|time|t)?|(?P<samples>sample))"
    rf"(?P<word>{'|'.join(_ROLE_OF)})(?:timestamp|time|at)?(?:(?:in)?(?P<unit>{'|'.join(_UNITS)}))?"
)
_TIME_WORDS = re.compile(
    r"\b(?:start|beg|begin|onset|offset|end|stop|duration|length|times?|timestamps?|timecode|ms|secs?|seconds|segments?"
    r"|anfang|beginn|ende|d[ée]but|fin|in[ií]cio|fim|inizio|начало|конец)\b|开始|结束|開始|結束|終了|시작|종료"
)


class TimeColumn(NamedTuple):
    """What a column's name says.

    Attributes:
        role: "offset", "end" or "duration".
        word: The part of the name that says so.
        seconds: In one of its units. None where the name gives a unit of unknown size, such as frames.
    """

    role: str
    word: str
    seconds: float | None


@functools.lru_cache(maxsize=1024)
def time_column(simple_name: str) -> TimeColumn | None:
    """Interprets a name that is in lower case, and without spaces and punctuation."""
    if not (match := _NAME.fullmatch(simple_name)):
        return None
    unit = match["unit"] or match["samples"] or "s"
    seconds = next(size for names, size in _UNITS.items() if re.fullmatch(names, unit))
    return TimeColumn(_ROLE_OF[match["word"]], match["word"], seconds)


def find_times(simple_names: Sequence[str], plain: dict[str, int]) -> dict[str, int]:
    """The position of each of "offset", "end" and "duration", given those of the fields with `plain` names."""
    columns = {i: column for i, name in enumerate(simple_names) if (column := time_column(name))}
    at = {column.word: position for position, column in columns.items()}
    found = {role: plain[role] for role in _ROLES if role in plain}
    if "end" not in found and at.get("onset", len(simple_names)) < at.get("offset", -1):  # As phoneticians use them.
        return found | {"offset": at["onset"], "end": at["offset"]}
    unpaired = {word for pair in _ONLY_IN_PAIRS.items() if not at.keys() >= set(pair) for word in pair}
    for role in _ROLES:
        candidates = [i for i, column in columns.items() if column.role == role and column.word not in unpaired]
        # A whole file is measured, so a length, which might count characters, is needed only after a start.
        needed = {"offset": True, "end": "duration" not in found or "offset" in found}.get(
            role, "offset" in found and "end" not in found
        )
        if candidates and needed:
            found.setdefault(role, min(candidates, key=lambda i: not columns[i].seconds))
    return found


def is_loose_pair(simple_name: str) -> bool:
    """Whether a name such as "from" stands for a time only if its cell holds one."""
    return simple_name in _ONLY_IN_PAIRS or simple_name in _ONLY_IN_PAIRS.values()


def looks_like_time(name: str, simple_name: str) -> bool:
    """Whether a column's name suggests that it says where in a recording the speech is."""
    words = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    if words.endswith(" id"):
        return False
    return _TIME_WORDS.search(words) is not None or time_column(simple_name) is not None
