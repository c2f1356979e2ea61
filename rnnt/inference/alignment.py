"""Forced alignment: word times for a known transcript in a recording of any length, and lattice posteriors."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from rapidfuzz.distance import Levenshtein

from rnnt.data.audio import read_utterance
from rnnt.data.corpus import Utterance
from rnnt.data.text import TextNormalizer, tokenize
from rnnt.data.tokenizers import UNKNOWN, Tokenizer
from rnnt.decoding.backend import Backend, Clip
from rnnt.decoding.decoder import Hypothesis
from rnnt.decoding.transcript import Transcript, Word, WordSpan, attach_punctuation, split_unspaced, timed_word
from rnnt.errors import UserError
from rnnt.inference.model_backend import ModelBackend
from rnnt.inference.recording import SHORTEST_SECONDS, Audio
from rnnt.inference.transcription import Transcriber
from rnnt.losses import lattice_scores
from rnnt.ops.graph import compile_step
from rnnt.structs import Padded

Moves = Sequence[tuple[int, int]]


@dataclasses.dataclass(frozen=True, repr=False)
class Lattice:
    """One utterance under a model. `rnnt.plots.alignment` draws it.

    Attributes:
        features: [frames, bins] the encoder's input.
        tokens: The U pieces of the transcript.
        occupancy: [T, U+1] the probability that the alignment is on frame t with u tokens emitted.
    """

    utterance: Utterance
    samples: np.ndarray
    sample_rate: int
    features: np.ndarray
    tokens: list[str]
    occupancy: np.ndarray
    frame_seconds: float


def lattice_of(backend: ModelBackend, utterance: Utterance) -> Lattice:
    """Returns where a model believes the tokens of an utterance's transcript to lie, over all alignments."""
    model = backend.model
    labels = backend.recipe.encode(utterance.text)
    samples = read_utterance(utterance, backend.sample_rate)
    arcs = backend.arcs(samples, labels)
    with tf.device("CPU"):
        features = model.frontend(Padded(tf.constant(samples[None]), tf.constant([len(samples)]))).values[0]
        occupancy = _occupancy_graph(tuple(backend.moves))(arcs)
    tokens = [backend.tokenizer.pieces[label] for label in labels]
    return Lattice(
        utterance, samples, backend.sample_rate, features.numpy(), tokens, occupancy.numpy(), backend.frame_seconds
    )


def align(transcriber: Transcriber, audio: Audio, text: str, sample_rate: int | None) -> Transcript:
    """Aligns the words of the normalised text. A long recording's words are first divided among its segments."""
    backend = transcriber.backend
    normalize = backend.normalizer or TextNormalizer()
    tokenizer = backend.tokenizer
    clips = list(transcriber.open(audio, sample_rate).clips())
    spans = attach_punctuation(WordSpan(word, slice(0)) for word in normalize(text).split())
    words = [span.text for span in spans]
    if words and not clips:
        raise UserError(
            f"The audio is silent or shorter than {SHORTEST_SECONDS:g} s, so it cannot hold the transcript. "
            "Check that the two belong together."
        )
    spans, spellings = _split_into_units(tokenizer, words, _spell(tokenizer, words))
    clip_numbers = _clip_of_each_word(backend, clips, spellings) if words and len(clips) > 1 else [0] * len(spans)
    timed: list[Word] = []
    for clip_number, group in itertools.groupby(clip_numbers):
        part = slice(len(timed), len(timed) + len(list(group)))
        tokens = _joined(spellings[part])
        aligned = best_path(backend.arcs(clips[clip_number].samples, tokens), tokens, backend.moves)
        timeline = transcriber.timeline(clips[clip_number])
        for span, labels in zip(spans[part], _spans(spellings[part]), strict=True):
            timed.append(timed_word(tokenizer, aligned, span._replace(labels=labels), timeline))
    return Transcript.of(timed)


def best_path(arcs: np.ndarray, tokens: list[int], moves: Moves = ((1, 0), (0, 1))) -> Hypothesis:
    """The likeliest of the paths that `lattice_scores` sums over, by Viterbi's algorithm.

    Args:
        arcs: [T, U+1, K] one utterance's log-scores of leaving cell (t, u) by each move, with no padding.
        tokens: The U labels.
        moves: The (frames, labels) that each kind of arc advances.

    Returns:
        The tokens with their frames, and the path's log-probability. A token's own is summed over its durations.

    Raises:
        UserError: If no path leads through the lattice.
    """
    score, arrived_by = _viterbi(arcs, moves)
    if not np.isfinite(score):
        raise UserError(
            f"No alignment puts {arcs.shape[1] - 1} tokens on {len(arcs)} frames. "
            "Check that the transcript belongs to the audio."
        )
    emitting = [kind for kind, (_, emitted) in enumerate(moves) if emitted]
    t = len(arcs)
    u = arcs.shape[1] - 1
    frames = []
    log_probs = []
    durations = []
    while u:
        skipped, emitted = moves[arrived_by[t, u]]
        t -= skipped
        u -= emitted
        if emitted:
            frames.append(t)
            durations.append(skipped)
            log_probs.append(float(np.logaddexp.reduce(arcs[t, u, emitting])))
    return Hypothesis(tokens, frames[::-1], log_probs[::-1], durations[::-1], score)


@functools.cache
def _occupancy_graph(moves: tuple[tuple[int, int], ...]) -> Callable[[np.ndarray], tf.Tensor]:
    def graph(arcs: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(arcs)
        scores = lattice_scores(arcs[None], shape[:1], shape[1:2] - 1, moves)
        return tf.reduce_sum(scores.occupancy[0], axis=-1)

    return compile_step(graph, tf.TensorSpec([None, None, len(moves)]))


def _viterbi(arcs: np.ndarray, moves: Moves) -> tuple[float, np.ndarray]:
    """The best path's score, and [T+1, U+1] the kind of the best arc into each cell, one anti-diagonal at a time."""
    length, positions, _ = arcs.shape
    best = np.full((length + 1, positions), -np.inf)
    best[0, 0] = 0.0
    arrived_by = np.zeros(best.shape, np.int16)
    for diagonal in range(length + positions - 1):
        for kind, (skipped, emitted) in enumerate(moves):
            # An arc must stay inside the lattice, and only one that emits nothing may land past the last frame.
            u = np.arange(max(diagonal + skipped + emitted - length, 0), min(diagonal + 1, positions - emitted))
            t = diagonal - u
            scores = best[t, u] + arcs[t, u, kind]
            target = (t + skipped, u + emitted)
            arrived_by[target] = np.where(scores > best[target], kind, arrived_by[target])
            best[target] = np.maximum(scores, best[target])
    return float(best[-1, -1]), arrived_by


def _spell(tokenizer: Tokenizer, words: list[str]) -> list[list[int]]:
    """The tokens of each word. A text in capitals is spelt in lower case, if the vocabulary was learnt from that."""
    spellings = [tokenize(tokenizer, word) for word in words]
    if not " ".join(words).isupper():
        return spellings
    lower = [tokenize(tokenizer, word.lower()) for word in words]

    def cost(tokens: list[int]) -> tuple[int, int]:
        return sum(tokenizer.pieces[token] == UNKNOWN for token in tokens), len(tokens)

    return min(spellings, lower, key=lambda each: cost(_joined(each)))


def _split_into_units(
    tokenizer: Tokenizer, words: list[str], spellings: list[list[int]]
) -> tuple[list[WordSpan], list[list[int]]]:
    """The units that get times, and the tokens of each. They differ from the words in scripts without spaces."""
    tokens = _joined(spellings)
    spans: list[WordSpan] = []
    for word, labels in zip(words, _spans(spellings), strict=True):
        spans += split_unspaced(tokenizer, tokens, WordSpan(word, labels))
    return spans, [tokens[span.labels] for span in spans]


def _clip_of_each_word(backend: Backend, clips: list[Clip], spellings: list[list[int]]) -> list[int]:
    """The clip of each word: where it or a substitute is recognised, and else between its neighbours."""
    recognized = []
    places = []  # A place is a clip's number plus the fraction of it that has passed.
    results = backend.decode(clips, backend.hotwords)
    for number, (clip, decoded) in enumerate(zip(clips, results, strict=True)):
        best = decoded.hypotheses[0]
        frames = len(clip.samples) / backend.sample_rate / backend.frame_seconds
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
