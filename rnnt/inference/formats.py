"""Writes a transcript as text, JSON, SRT, VTT, CTM or TextGrid, and cuts its words into the cues of subtitles."""

import dataclasses
import functools
import html
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import budoux
from praatio.utilities import textgrid_io

from rnnt.data.text import HAN, KANA, THAI, has_unspaced
from rnnt.decoding.transcript import Transcript, Word, join_words
from rnnt.errors import UserError
from rnnt.metrics import json_line

_CUE_LINES = 2
_CUE_SECONDS = 6.0
_PAUSE_SECONDS = 1.0
_LINGER_SECONDS = 0.7
_SENTENCE_END = re.compile(r"[.!?…。！？؟।։።။។]\W*$")
_ABBREVIATION = re.compile(r"\W*(?:(?:[^\W\d_]\.){2,}|[A-HJ-Z]\.|(?:Mrs?|Ms|Messrs|Dr|Prof|Sra?|St|Mme|vs)\.)")
# Small kana, marks of length or repetition, and the vowels of Thai and Lao that go after or before a consonant.
_STARTS_NO_LINE = tuple("ぁぃぅぇぉっゃゅょゎァィゥェォッャュョヮヵヶーゝゞヽヾ々ะาำๅๆฯະາຳໆ")
_ENDS_NO_LINE = tuple("เแโใไເແໂໃໄ\u17d2\u1039")  # And the signs that stack Khmer's and Myanmar's consonants.

_SHORTEST_INTERVAL = 0.001
_SRT_MARKUP = re.compile(r"(?<=[<{&\\])|(?<=--)(?=>)")
_UNSAFE_IN_NAME = re.compile(r"[\s/\\%;:\x00-\x1f]|^\.")


class Cue(NamedTuple):
    """What is on the screen from `start` to `end`, in seconds."""

    start: float
    end: float
    text: str


class _Convention(NamedTuple):
    """How wide a line may be, where a Chinese character has two columns, and the language that phrases are found in."""

    columns: int
    language: str | None = None


_SPACED = _Convention(42)
_CONVENTIONS = {
    KANA: _Convention(26, "japanese"),
    HAN: _Convention(32, "simplified_chinese"),
    THAI: _Convention(35, "thai"),
}


def render(
    transcript: Transcript,
    format: str,
    name: str = "audio",
    fields: Mapping[str, Any] | None = None,
    seconds: float = 0.0,
) -> str:
    """Writes a transcript out as `rnnt transcribe` does.

    Args:
        transcript: From `Recognizer` or `Stream`.
        format: "text", "json", "srt", "vtt", "ctm" or "textgrid".
        name: What CTM calls the recording.
        fields: What a JSON object starts with.
        seconds: The recording's length, for a TextGrid. Without it, that ends with the last word.

    Returns:
        A file's whole content, in lines that each end with a newline.

    Raises:
        UserError: If there is no such format.
    """
    match format:
        case "text":
            return transcript.text + "\n"
        case "json":
            return json_line({**(fields or {}), **_transcript_record(transcript)})
        case "srt":
            return "".join(_srt_cue(number, cue) for number, cue in enumerate(cues(transcript.words), 1))
        case "vtt":
            return "WEBVTT\n\n" + "".join(map(_vtt_cue, cues(transcript.words)))
        case "ctm":
            return "".join(_ctm_line(safe_name(name), word) for word in transcript.words)
        case "textgrid":
            return _textgrid(transcript.words, seconds)
    raise UserError(f"There is no format {format!r}. Choose text, json, srt, vtt, ctm or textgrid.")


def word_record(word: Word) -> dict[str, Any]:
    """Returns a word as JSON has it."""
    return {"word": word.word, "start": word.start, "end": word.end, "confidence": word.confidence}


def safe_name(name: str) -> str:
    """Percent-encodes what could not stand in a CTM field or a file's name."""
    return _UNSAFE_IN_NAME.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)


def cues(words: Sequence[Word]) -> Iterator[Cue]:
    """Groups words into cues. Each lingers after its last emission, which may be early, but not into the next cue."""
    groups: list[list[Word]] = []
    for phrase in _phrases(words):
        if groups and _fits(groups[-1], phrase):
            groups[-1].append(phrase)
        else:
            groups.append([phrase])
    for group, following in zip(groups, [*groups[1:], None], strict=False):
        end = group[-1].end + _LINGER_SECONDS
        if following:
            end = min(end, following[0].start)
        yield Cue(group[0].start, end, "\n".join(_lines(group)))


def _phrases(words: Sequence[Word]) -> Iterator[Word]:
    """The words, with the characters of a script without spaces merged into phrases that no line break may split."""
    starts = [i for i, word in enumerate(words) if not i or word.separator or _pauses(words[i - 1], word)]
    for start, stop in itertools.pairwise([*starts, len(words)]):
        if stop - start > 1:
            yield from _phrases_of_run(words[start:stop])
        else:
            yield words[start]


def _phrases_of_run(run: Sequence[Word]) -> Iterator[Word]:
    text = join_words(run)
    columns, language = _convention(text)
    if language == "simplified_chinese" and len(text.encode("big5", "ignore")) > len(text.encode("gb2312", "ignore")):
        language = "traditional_chinese"
    offsets = list(itertools.accumulate((len(word.word) for word in run), initial=0))
    if language:
        phrases = _parser(language).parse(text)
        breaks = set(itertools.accumulate(map(len, phrases)))
    else:
        breaks = set(offsets)
    phrase = run[0]
    for word, offset in zip(run[1:], offsets[1:], strict=False):
        allowed = not word.word.startswith(_STARTS_NO_LINE) and not phrase.word.endswith(_ENDS_NO_LINE)
        wanted = offset in breaks or _SENTENCE_END.search(phrase.word) or word.end - phrase.start > _CUE_SECONDS
        if (allowed and wanted) or _width(phrase.word + word.word) > columns:
            yield phrase
            phrase = word
        else:
            confidence = phrase.confidence * word.confidence
            phrase = Word(phrase.word + word.word, phrase.start, word.end, confidence, phrase.separator)
    yield phrase


@functools.cache
def _parser(language: str) -> budoux.Parser:
    return getattr(budoux, f"load_default_{language}_parser")()


def _convention(text: str) -> _Convention:
    """Chinese characters beside kana are Japanese."""
    if not has_unspaced(text):
        return _SPACED
    for script, convention in _CONVENTIONS.items():
        if re.search(f"[{script}]", text):
            return convention
    return _SPACED


def _pauses(before: Word, word: Word) -> bool:
    return word.start - before.end >= _PAUSE_SECONDS


def _fits(cue: list[Word], word: Word) -> bool:
    if word.start <= cue[0].start:  # Or the cue would be shown for no time.
        return True
    in_time = not _pauses(cue[-1], word) and word.end - cue[0].start <= _CUE_SECONDS
    return in_time and not _starts_sentence(cue[-1].word, word.word) and len(_lines([*cue, word])) <= _CUE_LINES


def _starts_sentence(before: str, word: str) -> bool:
    """A full stop ends no sentence after a title or an initial, nor between a capital and a word in lower case."""
    if not _SENTENCE_END.search(before) or _ABBREVIATION.fullmatch(before):
        return False
    return not (before[0].isupper() and word[0].islower())


def _lines(words: list[Word]) -> list[str]:
    columns = _convention(join_words(words)).columns
    lines = [words[0].word]
    for word in words[1:]:
        longer = lines[-1] + word.separator + word.word
        if _width(longer) <= columns:
            lines[-1] = longer
        else:
            lines.append(word.word)
    return lines


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)


def _transcript_record(transcript: Transcript) -> dict[str, Any]:
    record: dict[str, Any] = {"text": transcript.text, "words": [word_record(word) for word in transcript.words]}
    if transcript.nbest:
        record["nbest"] = [dataclasses.asdict(alternative) for alternative in transcript.nbest]
    if transcript.is_endpoint:
        record["is_endpoint"] = True
    return record


def _ctm_line(name: str, word: Word) -> str:
    text = word.word.replace(" ", "")  # Between a word and its punctuation, it would start another field.
    return f"{name} 1 {word.start:.3f} {word.end - word.start:.3f} {text} {word.confidence:.4f}\n"


def _srt_cue(number: int, cue: Cue) -> str:
    # SRT has no escapes. An invisible word joiner keeps a player from seeing a tag, an entity or a time line.
    text = _SRT_MARKUP.sub("\u2060", cue.text)
    return f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n\n"


def _vtt_cue(cue: Cue) -> str:
    return f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{html.escape(cue.text, quote=False)}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _textgrid(words: Sequence[Word], seconds: float) -> str:
    intervals = list(_intervals(words))
    span = {"xmin": 0.0, "xmax": max(seconds, intervals[-1][1] if intervals else _SHORTEST_INTERVAL)}
    tier = {"class": "IntervalTier", "name": "words", "entries": intervals, **span}
    return textgrid_io.getTextgridAsStr({"tiers": [tier], **span}, "long_textgrid", includeBlankSpaces=True)


def _intervals(words: Sequence[Word]) -> Iterator[tuple[float, float, str]]:
    """Praat's intervals neither overlap nor are empty, so words that were emitted on one frame share it."""
    groups = [list(group) for _, group in itertools.groupby(words, key=lambda word: word.start)]
    previous_end = 0.0
    for group, following in zip(groups, [*groups[1:], None], strict=False):
        start = max(previous_end, group[0].start)
        end = min(max(word.end for word in group), following[0].start if following else math.inf)
        step = max((end - start) / len(group), _SHORTEST_INTERVAL)
        for number, word in enumerate(group):
            previous_end = round(start + (number + 1) * step, 6)
            yield round(start + number * step, 6), previous_end, word.word
