"""The names and units that the columns of a start, an end or a duration go by."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rnnt.data import problems
from rnnt.data.corpus import Corpus, has_extras
from rnnt.data.problems import BadRow, Problem
from rnnt.data.row_audio import RowAudio
from rnnt.errors import UserError, did_you_mean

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


SPEAKER = "speaker"
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def check_names(columns: Sequence[str] | None) -> None:
    """Raises `UserError` unless `columns` is None or a sequence of names."""
    if columns is not None and (isinstance(columns, str) or not all(isinstance(name, str) for name in columns)):
        raise UserError(f'Extra columns are a list of names, such as ["speaker"], not {columns!r}.')


def pick_extras(cells: Mapping[str, Any], speaker: str | None, columns: Sequence[str] | None) -> dict[str, Any]:
    """Returns the `extras` of an utterance.

    Args:
        cells: All that the source says about it, by column. A type stands for a value that was too large to keep.
        speaker: The speaker, by whichever name or file the source gives it.
        columns: The names to pick. None picks every filled column that is not a standard field.

    Raises:
        BadRow: If a named column is missing or empty, or holds neither text nor a finite number.
    """
    if columns is not None:
        return {name: _named(name, {SPEAKER: speaker} if name == SPEAKER else cells) for name in columns}
    standard = set(find_fields(tuple(cells)).values())
    others = (item for position, item in enumerate(cells.items()) if position not in standard)
    return {name: value for name, value in others if value is not None and not isinstance(value, type)}


def with_columns(corpus: Corpus, columns: Sequence[str]) -> tuple[Corpus, list[Problem]]:
    """Returns `corpus` with just `columns` as its extras, and a problem for each utterance that lacks one."""
    check_names(columns)
    if not columns and not has_extras(corpus):
        return corpus, []
    complete, problems = np.ones(len(corpus), bool), []

    def extras_of(row: int) -> dict[str, Any]:
        utterance = corpus[row]
        try:
            return pick_extras(utterance.extras, utterance.speaker, columns)
        except BadRow as bad:
            advice = " A Corpus has only the columns that load_corpus(..., columns=[...]) was asked for."
            problems.append(Problem(utterance.origin, bad.problem.kind, bad.problem.message + advice))
            complete[row] = False
            return {}

    narrowed = Corpus(utterance._replace(extras=extras_of(row)) for row, utterance in enumerate(corpus))
    return narrowed.with_repeats(corpus.repeats).select(complete), problems


def _named(name: str, cells: Mapping[str, Any]) -> str | float:
    key = name if name in cells else next((key for key in cells if simplify(key) == simplify(name)), None)
    value = None if key is None else cells[key]
    if value is None or value == "":
        hint = did_you_mean(name, cells) if key is None else ""
        raise BadRow("missing column", f"the row has no value for the extra column {name!r}.{hint}")
    if not isinstance(value, str) and not (isinstance(value, int | float) and abs(value) <= _MAX_FLOAT32):
        raise malformed(f"column {name!r}", value, "text or one finite number")
    return value


class Row(NamedTuple):
    """An utterance as its corpus states it. Its audio has not been looked for, and `duration` may be unknown.

    `channel_if_several` marks a channel that may have been split off already, so that a mono file is taken whole.
    `columns` has all of the row's named cells, from which extra columns are picked. `in_samples` marks an offset and
    a duration that count the audio's samples. The rest is as in `Utterance`.
    """

    origin: str
    audio: str
    text: str
    id: str | None = None
    duration: float | None = None
    offset: float | None = None
    channel: int | None = None
    speaker: str | None = None
    record: tuple[int, int] | None = None
    channel_if_several: bool = False
    columns: Mapping[str, Any] = MappingProxyType({})
    row_audio: RowAudio | None = None
    in_samples: bool = False


Rows: TypeAlias = Iterator[Row | Problem]

FIELD_NAMES = {
    "audio": "audio_filepath file_name path audio_path audio_file audio_filename file_path wav_filename wav_path "
    "wav_file audio wav file clip recording",
    "text": "text sentence transcript transcription normalized_text raw_text raw_transcription",
    "id": "id utterance_id utt_id",
    "duration": "duration duration_s duration_sec duration_secs duration_seconds seconds",
    "offset": "offset offset_s start start_s start_seconds start_time begin begin_time",
    "end": "end end_s end_seconds end_time",
    "channel": "channel",
    "speaker": "speaker speaker_id client_id speaker_name spk_id",
}
"""The names that each field goes by, best first. Letter case, spaces and punctuation in a name do not matter.

Times go by further names and units, which `times` knows.
"""

_NUMBER = re.compile(r"[+-]?(?:\d++[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)")
_ZERO_PADDED = re.compile(r"0\d")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


@functools.lru_cache(maxsize=1024)
def simplify(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


_SIMPLE_NAMES = {field: [simplify(name) for name in names.split()] for field, names in FIELD_NAMES.items()}


@functools.lru_cache(maxsize=256)
def find_fields(names: tuple[str, ...]) -> dict[str, int]:
    """The position in `names` of each field that is there."""
    simple = [simplify(name) for name in names]
    best = {field: next((name for name in known if name in simple), None) for field, known in _SIMPLE_NAMES.items()}
    plain = {field: simple.index(name) for field, name in best.items() if name is not None}
    return plain | find_times(simple, plain)


def missing_column(where: str, names: Sequence[str], field: str) -> UserError:
    choices = ", ".join(FIELD_NAMES[field].split()[:4])
    return UserError(
        f"{where}: none of the columns ({', '.join(names):.200}) is known to hold the {field}. "
        f"Name it one of: {choices}."
    )


def names_of_field(field: str, names: Sequence[str]) -> list[str]:
    """Those of `names` that `field` goes by, best first."""
    known = _SIMPLE_NAMES[field]
    return sorted((name for name in names if simplify(name) in known), key=lambda name: known.index(simplify(name)))


def row_from_fields(
    origin: str, names: tuple[str, ...], values: Sequence[Any], columns: Mapping[str, Any], require_text: bool
) -> Row | Problem:
    """Makes a row of the `values` that go by `names`. `columns` goes into it as it is."""
    get = {field: values[position] for field, position in find_fields(names).items()}.get
    try:
        audio, text = audio_path(get("audio")), transcript(get("text"), require_text)
        offset, duration, in_samples = _segment(names, values)
        name, speaker = label(get("id"), "id"), label(get("speaker"), "speaker")
        channel = _channel_number(get("channel"))
        return Row(
            origin, audio, text, name, duration, offset, channel, speaker, columns=columns, in_samples=in_samples
        )
    except BadRow as bad:
        return bad.at(origin)


@functools.lru_cache(maxsize=256)
def _time_columns(names: tuple[str, ...]) -> list[tuple[str, int, float | None]]:
    """The field, the position and the unit in seconds of each column of times."""
    fields = find_fields(names)
    found = [(field, fields[field]) for field in ("offset", "end", "duration") if field in fields]
    return [(field, i, column.seconds if (column := time_column(simplify(names[i]))) else 1.0) for field, i in found]


def _segment(names: tuple[str, ...], values: Sequence[Any]) -> tuple[float | None, float | None, bool]:
    """A row's offset and duration, and whether they are in samples rather than in seconds."""
    given: dict[str, float] = {}
    counted: dict[str, float] = {}
    for field, position, unit in _time_columns(names):
        name, value = names[position], values[position]
        if field != "duration" and is_loose_pair(simplify(name)) and not is_time(value):
            continue
        if (number := _number_in(name, value, field, unit)) is not None:
            (counted if unit == SAMPLES else given)[field] = number
    if counted and (rate := _stated_rate(names, values)):
        given, counted = given | {field: count / rate for field, count in counted.items()}, {}
    if counted and given and not ("end" in counted and given.keys() == {"duration"}):
        raise BadRow("malformed row", "some times are in samples and others are not. Give them all in one unit.")
    get = (counted or given).get
    if get("duration") is None and (get("offset") is None) != (get("end") is None):
        _refuse_empty_time(names, values)
    offset, duration = get("offset"), get("duration")
    if (end := get("end")) is not None:
        offset = offset or 0.0
        duration = _agreed(duration, length(offset, end))
    return offset, duration, bool(counted)


def _refuse_empty_time(names: tuple[str, ...], values: Sequence[Any]) -> None:
    """Of a row's start and end, one that is left empty may be the file's own or may have been lost."""
    for field, position, _ in _time_columns(names):
        if field != "duration" and values[position] in (None, ""):
            fix = "Fill it in, or leave both empty for the whole file."
            raise BadRow("malformed row", f"the segment has one of its times, but {names[position]!r} is empty. {fix}")


def _number_in(name: str, value: object, field: str, unit: float | None) -> float | None:
    """A time in seconds, or a count of samples."""
    if value is None or value == "":
        return None
    if unit == 1 or (unit and isinstance(value, str) and ":" in value):
        return seconds(value, field)
    if unit is None:
        raise BadRow("malformed row", f"the unit of {name!r} has no known length. Give it in seconds, ms or samples.")
    if isinstance(value, str) and may_be_thousands(value.replace(".", ",")):
        raise BadRow("malformed row", f"the time {value} is ambiguous. Write it with no separator of thousands.")
    number = float(value.replace(",", ".")) if isinstance(value, str) and is_number(value.strip()) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < 1e15:
        raise malformed(name, value, "a number, 0 or more")
    return number if unit == SAMPLES else round(number * unit, 9)


def _stated_rate(names: tuple[str, ...], values: Sequence[Any]) -> float | None:
    stated = (i for i, name in enumerate(names) if simplify(name) in ("samplerate", "samplingrate", "sr"))
    return next((_number_in(names[i], values[i], "sample rate", SAMPLES) for i in stated), None)


def transcript(value: object, required: bool) -> str:
    if value is None and not required:
        return ""
    if value is None:
        raise BadRow("missing text", 'the row has no "text". A clip without words needs "text": "".')
    if not isinstance(value, str):
        raise malformed("text", value, "a string in quotes")
    return value


def seconds(value: object, field: str) -> float | None:
    """A time, given as a number, as digits with a decimal point or comma, or as [hours:]minutes:seconds."""
    if value is None or value == "":
        return None
    number = _parse_seconds(value.strip()) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < 1e9:
        raise malformed(field, value, "a number of seconds, 0 or more")
    return float(number)


def may_be_thousands(cell: str) -> bool:
    """Whether a number reads like 1,250, which is a thousand times larger in some countries than in others."""
    return _MAYBE_THOUSANDS.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_plain_number(cell: str) -> bool:
    """Whether text stands for a quantity. A code such as 007 does not."""
    return is_number(cell) and not _ZERO_PADDED.match(cell)


def is_time(value: object) -> bool:
    """Whether a cell holds what `seconds` reads."""
    try:
        return seconds(value, "time") is not None
    except BadRow:
        return False


def length(start: float, end: float) -> float:
    if end <= start:
        raise BadRow("malformed row", f"the segment ends at {end:g} s, which is not after its start at {start:g} s.")
    return round(end - start, 9)


def _channel_number(value: object) -> int | None:
    if value is None or value == "":
        return None
    digits = re.fullmatch(r"(\d{1,3})(?:[.,]0+)?", str(value).strip())
    if digits is None or int(digits[1]) >= problems.MAX_CHANNELS:
        raise malformed("channel", value, f"a whole number from 0 to {problems.MAX_CHANNELS - 1}")
    return int(digits[1])


def label(value: object, field: str) -> str | None:
    if not isinstance(value, str | int | float | None):
        raise malformed(field, value, "a string or a number")
    return None if value is None else str(value) or None


def malformed(field: str, value: object, expected: str) -> BadRow:
    return BadRow("malformed row", f"the {field} is {value!r:.60}, but must be {expected}.")


def audio_path(value: object) -> str:
    if value is None or value == "":
        raise BadRow("missing audio", 'the row names no audio file. Give its path as "audio_filepath".')
    if not isinstance(value, str) or "\0" in value:
        raise malformed("audio path", value, "the name of one file")
    return value


def _parse_seconds(text: str) -> float:
    if is_number(text):
        return float(text.replace(",", "."))
    if clock := _CLOCK.fullmatch(text):
        return 3600 * float(clock[1] or 0) + 60 * float(clock[2]) + float(clock[3].replace(",", "."))
    return math.nan


def _agreed(duration: float | None, span: float) -> float:
    if duration is not None and abs(duration - span) > problems.DURATION_TOLERANCE:
        raise BadRow("wrong duration", f"the duration is {duration:g} s, but start and end are {span:g} s apart.")
    return span
