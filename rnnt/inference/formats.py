"""A transcript as text, JSON, SRT, WebVTT or CTM."""

import dataclasses
import html
import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rnnt.decoding.transcript import Transcript, Word
from rnnt.errors import UserError

_LINE_CHARACTERS, _CUE_LINES = 42, 2
_CUE_SECONDS, _PAUSE_SECONDS, _LINGER_SECONDS = 6.0, 1.0, 0.7
_SENTENCE_END = re.compile(r"[.!?…。！？؟।]\W*$")
_ABBREVIATION = re.compile(r"\W*(?:(?:[^\W\d_]\.){2,}|[A-HJ-Z]\.|(?:Mrs?|Ms|Messrs|Dr|Prof|Sra?|St|Mme|vs)\.)")
_SRT_MARKUP = re.compile(r"(?<=[<{&\\])|(?<=--)(?=>)")
_UNSAFE_IN_NAME = re.compile(r"[\s/\\%;:\x00-\x1f]|^\.")


class _Cue(NamedTuple):
    start: float
    end: float
    text: str


def render(transcript: Transcript, format: str, name: str = "audio", fields: Mapping[str, Any] | None = None) -> str:
    """Writes a transcript out as `rnnt transcribe` does.

    Args:
        transcript: From `Recognizer` or `Stream`.
        format: "text", "json", "srt", "vtt" or "ctm".
        name: What CTM calls the recording.
        fields: What a JSON object starts with.

    Returns:
        A file's whole content, in lines that each end with a newline.

    Raises:
        UserError: If there is no such format.
    """
    match format:
        case "text":
            return transcript.text + "\n"
        case "json":
            record = {key: value for key, value in dataclasses.asdict(transcript).items() if key != "nbest" or value}
            return json_line({**(fields or {}), **record})
        case "srt":
            return "".join(_srt_cue(number, cue) for number, cue in enumerate(_cues(transcript.words), 1))
        case "vtt":
            return "WEBVTT\n\n" + "".join(map(_vtt_cue, _cues(transcript.words)))
        case "ctm":
            return "".join(_ctm_line(safe_name(name), word) for word in transcript.words)
    raise UserError(f"There is no format {format!r}. Choose text, json, srt, vtt or ctm.")


def json_line(record: Mapping[str, Any]) -> str:
    # A file's name need not be valid UTF-8. What then stands for its bytes can only be written as an escape.
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def safe_name(name: str) -> str:
    """Percent-encodes what could not stand in a CTM field or a file's name."""
    return _UNSAFE_IN_NAME.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)


def _ctm_line(name: str, word: Word) -> str:
    text = word.word.replace(" ", "")  # Between a word and its punctuation, it would start another field.
    return f"{name} 1 {word.start:.3f} {word.end - word.start:.3f} {text} {word.confidence:.4f}\n"


def _srt_cue(number: int, cue: _Cue) -> str:
    # SRT has no escapes. An invisible word joiner keeps a player from seeing a tag, an entity or a time line.
    text = _SRT_MARKUP.sub("\u2060", cue.text)
    return f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n\n"


def _vtt_cue(cue: _Cue) -> str:
    return f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{html.escape(cue.text, quote=False)}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _cues(words: Sequence[Word]) -> Iterator[_Cue]:
    """A cue stays a little after its last word's emission, which may come early in that word, but not into the next."""
    groups: list[list[Word]] = []
    for word in words:
        if groups and _fits(groups[-1], word):
            groups[-1].append(word)
        else:
            groups.append([word])
    for group, following in zip(groups, [*groups[1:], None], strict=False):
        end = group[-1].end + _LINGER_SECONDS
        yield _Cue(group[0].start, min(end, following[0].start) if following else end, "\n".join(_lines(group)))


def _fits(cue: list[Word], word: Word) -> bool:
    if word.start <= cue[0].start:  # Or the cue would be shown for no time.
        return True
    in_time = word.start - cue[-1].end < _PAUSE_SECONDS and word.end - cue[0].start <= _CUE_SECONDS
    return in_time and not _starts_sentence(cue[-1].word, word.word) and len(_lines([*cue, word])) <= _CUE_LINES


def _starts_sentence(before: str, word: str) -> bool:
    """A full stop ends no sentence after a title or an initial, nor between a capital and a word in lower case."""
    if not _SENTENCE_END.search(before) or _ABBREVIATION.fullmatch(before):
        return False
    return not (before[0].isupper() and word[0].islower())


def _lines(words: list[Word]) -> list[str]:
    text = " ".join(word.word.replace(" ", "\0") for word in words)  # No line may begin with a word's punctuation.
    lines = textwrap.wrap(text, _LINE_CHARACTERS, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]
