"""Forced alignment: the times of a known transcript's words, in a recording of any length."""

import itertools
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from rnnt.data.text import tokenize
from rnnt.data.tokenizers import UNKNOWN, Tokenizer
from rnnt.decoding.transcript import Transcript, Word, WordSpan, attach_punctuation, split_unspaced, timed_word
from rnnt.errors import UserError
from rnnt.inference.model_backend import RunEngine
from rnnt.inference.recording import SHORTEST_SECONDS, Clip, Recording
from rnnt.inference.transcription import decode_clips, timeline_of


def align(engine: RunEngine, recording: Recording, text: str) -> Transcript:
    """Aligns the words of the normalised text. A long recording's words are first shared out among its segments."""
    spans = attach_punctuation(WordSpan(word, slice(0)) for word in engine.normalizer(text).split())
    words, clips = [span.text for span in spans], list(recording.clips())
    if words and not clips:
        raise UserError(
            f"The audio is silent or shorter than {SHORTEST_SECONDS:g} s, so it cannot hold the transcript. "
            "Check that the two belong together."
        )
    spans, spellings = _split(engine.tokenizer, words, _spell(engine.tokenizer, words))
    homes = _home_clips(engine, clips, spellings) if words and len(clips) > 1 else [0] * len(spans)
    timed: list[Word] = []
    for home, group in itertools.groupby(homes):
        share = slice(len(timed), len(timed) + len(list(group)))
        timed += _align_clip(engine, clips[home], spans[share], spellings[share])
    return Transcript.of(timed)


def _spell(tokenizer: Tokenizer, words: list[str]) -> list[list[int]]:
    """The tokens of each word. A text in capitals is spelt in lower case, if the vocabulary was learnt from that."""
    spellings = [tokenize(tokenizer, word) for word in words]
    if not " ".join(words).isupper():
        return spellings
    lower = [tokenize(tokenizer, word.lower()) for word in words]

    def cost(tokens: list[int]) -> tuple[int, int]:
        return sum(tokenizer.pieces[token] == UNKNOWN for token in tokens), len(tokens)

    return min(spellings, lower, key=lambda each: cost(_joined(each)))


def _split(
    tokenizer: Tokenizer, words: list[str], spellings: list[list[int]]
) -> tuple[list[WordSpan], list[list[int]]]:
    """The units that get times, and the tokens of each. They differ from the words in scripts without spaces."""
    tokens = _joined(spellings)
    spans = [
        unit for span in map(WordSpan, words, _spans(spellings)) for unit in split_unspaced(tokenizer, tokens, span)
    ]
    return spans, [tokens[span.labels] for span in spans]


def _align_clip(engine: RunEngine, clip: Clip, words: list[WordSpan], spellings: list[list[int]]) -> list[Word]:
    aligned, timeline = engine.align(clip.samples, _joined(spellings)), timeline_of(engine, clip)
    spans = (word._replace(labels=labels) for word, labels in zip(words, _spans(spellings), strict=True))
    return [timed_word(engine.tokenizer, aligned, span, timeline) for span in spans]


def _home_clips(engine: RunEngine, clips: list[Clip], spellings: list[list[int]]) -> list[int]:
    """The clip of each word: where it or a substitute is recognised, and else between its neighbours."""
    recognized, places = [], []  # A place is a clip's number plus the share of it that has passed.
    for number, (clip, (best, *_)) in enumerate(zip(clips, decode_clips(engine, clips), strict=True)):
        frames = len(clip.samples) / engine.sample_rate / engine.frame_seconds
        recognized += best.tokens
        places += [number + frame / frames for frame in best.frames]
    tokens = _joined(spellings)
    anchors = [(-1, 0.0)]
    for edit in Levenshtein.opcodes(tokens, recognized):
        anchors += zip(range(edit.src_start, edit.src_end), places[edit.dest_start : edit.dest_end], strict=False)
    known, known_places = zip(*anchors, (len(tokens), len(clips)), strict=True)
    estimates = np.interp(np.arange(len(tokens)), known, known_places)
    return [int(np.median(estimates[span])) for span in _spans(spellings)]


def _joined(spellings: Sequence[list[int]]) -> list[int]:
    return list(itertools.chain.from_iterable(spellings))


def _spans(spellings: Sequence[list[int]]) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise(itertools.accumulate(map(len, spellings), initial=0))]
