"""New training utterances, spliced from the words of a small corpus.

The word boundaries come from forced alignment with Gaussian HMMs that are trained on the corpus from a flat start.
A common word has states of its own. The others are spelt out in states that belong to their letters.
"""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import gin
import numpy as np
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Count, Positive
from rnnt.config.validation import checked
from rnnt.data.audio import read_utterance
from rnnt.data.corpus import Corpus, Utterance, has_extras
from rnnt.data.loader import Reader
from rnnt.errors import UserError
from rnnt.features import LogMel
from rnnt.structs import Padded
from rnnt.system import parallel
from rnnt.system.cache import Arrays, Cache

__all__ = ["Splicing"]

_log = logging.getLogger(__name__)

_FADE_SECONDS = 0.002
_SILENCE_SECONDS = 0.25
_MARGIN_FRAMES = 3

_ALIGNER_VERSION = 1  # Raise it when the same input may be aligned differently.
_SILENCE = 0  # Its HMM state.
_ROUNDS = 8  # Of Viterbi training.
_COMMON = 5  # A word that occurs so often has states of its own.
_GROUP_CELLS = 2**21  # Frames times states of the utterances that go through Viterbi together.

_Spans = list[np.ndarray | None]
"""For each clip, the [words, 2] frames that `align_words` gives, or None."""


class Cut(NamedTuple):
    """An utterance in pieces: silence, each word with half of the pauses beside it, silence."""

    speaker: str | None
    words: list[str]
    samples: np.ndarray
    edges: list[int]
    """One more than words, in samples."""
    extras: tuple[tuple[str, str], ...] = ()


@dataclasses.dataclass
class Spliced:
    """A corpus followed by new utterances, whose audio is joined when it is read."""

    corpus: Corpus
    pieces: dict[str, list[np.ndarray]]
    """By a new utterance's id; views into the donors' samples."""

    def reader(self, read: Reader) -> Reader:
        """Extends a reader of the corpus's own utterances to the new ones."""

        def extended(utterance: Utterance, sample_rate: int) -> np.ndarray:
            if utterance.audio_filepath or utterance.row_audio:
                return read(utterance, sample_rate)
            return join(self.pieces[utterance.id], round(_FADE_SECONDS * sample_rate))

        return extended


@gin.register
@checked
@dataclasses.dataclass
class Splicing:
    """Adds training utterances that are joined from the corpus's own words, in random orders.

    On a few hours of speech or less, a model memorises the sentences and ignores the audio. Splicing prevents that.

    Attributes:
        share: The fraction of an epoch's utterances that are new. The corpus's own are drawn as often as before.
            0 turns splicing off.
        utterances: How many different new utterances are made.
        words: The fewest and the most words in one.
        max_hours: The most audio that words are taken from. It is kept in memory, and its alignment is cached.

    Raises:
        UserError: If a setting is out of range.
    """

    share: BelowOne = 0.75
    utterances: Count = 30000
    words: tuple[Count, Count] = (2, 9)
    max_hours: Positive = 2.0

    def __post_init__(self) -> None:
        if self.words[0] > self.words[1]:
            raise UserError(f"Splicing.words is {self.words}, but the fewest come before the most. Swap them.")

    def extend(
        self,
        corpus: Corpus,
        normalize: Callable[[str], str],
        sample_rate: int,
        seed: int,
        skip_bad: bool = False,
        read: Reader = read_utterance,
    ) -> Spliced:
        """Aligns the corpus's words, and adds utterances that are joined from them.

        A new utterance takes its words from utterances with equal `extras`, and inherits those.

        Args:
            corpus: The training utterances.
            normalize: From a transcript as given to words separated by spaces.
            sample_rate: The rate of the new audio, in hertz.
            seed: The new utterances follow from it and the corpus alone.
            skip_bad: Whether unreadable audio is passed over, rather than an error.
            read: From an utterance and the sample rate to its [samples] float32.

        Returns:
            The longer corpus, and the means to read its new utterances.

        Raises:
            UserError: If no utterance can be aligned, or an extra column holds numbers.
        """
        _refuse_numeric_extras(corpus)
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(corpus))
        fits = np.cumsum(corpus.durations[order]) <= 3600 * self.max_hours
        donors = corpus.select(np.sort(order[fits]))
        _log.info("Splicing %s new utterances from the words of %s.", f"{self.utterances:,}", f"{len(donors):,}")
        cuts = _cut_into_words(donors, normalize, read, sample_rate, skip_bad)
        if not cuts:
            raise UserError("No utterance could be cut into words for splicing. Pass --gin.Recipe.splicing=None.")
        by_voice = _group(cuts, lambda cut: (cut.speaker, cut.extras), sample_rate)
        by_extras = _group(cuts, lambda cut: cut.extras, sample_rate)
        rows = []
        pieces = {}
        for number in parallel.progress(range(self.utterances), "Splicing", "utterances"):
            # Half keep one voice; the others change it from word to word.
            keeps_voice = number % 2 == 1
            cut = cuts[rng.integers(len(cuts))] if keeps_voice or len(by_extras) > 1 else cuts[0]
            source = by_voice[cut.speaker, cut.extras] if keeps_voice else by_extras[cut.extras]
            word_count = int(rng.integers(self.words[0], self.words[1] + 1))
            name = f"spliced-{number}"
            pieces[name], words = source.draw(word_count, rng)
            seconds = sum(map(len, pieces[name])) / sample_rate
            rows.append(Utterance(name, "", seconds, " ".join(words), origin="spliced", extras=dict(cut.extras)))
        if len(cuts) < len(donors):
            _log.info("Splicing leaves out %d that have no words, or too little audio.", len(donors) - len(cuts))
        each = corpus.repeats.sum() * self.share / (1 - self.share) / len(rows)
        repeats = np.concatenate([corpus.repeats, np.full(len(rows), each)])
        return Spliced(Corpus(itertools.chain(corpus, rows)).with_repeats(repeats), pieces)


class Donors:
    """The aligned utterances that one new utterance may take its words from."""

    def __init__(self, cuts: Sequence[Cut], sample_rate: int) -> None:
        self._cuts = cuts
        self._silence = round(_SILENCE_SECONDS * sample_rate)
        self._words: list[tuple[Cut, int]] = []
        for cut in cuts:
            self._words += [(cut, place) for place in range(len(cut.words))]

    def draw(self, count: int, rng: np.random.Generator) -> tuple[list[np.ndarray], list[str]]:
        """The pieces and words of an utterance: runs of one or two words, between the silences of one donor."""
        outer = self._cuts[int(rng.integers(len(self._cuts)))]
        leading_silence = outer.samples[: outer.edges[0]][-self._silence :]
        trailing_silence = outer.samples[outer.edges[-1] :][: self._silence]
        pieces = [leading_silence]
        words: list[str] = []
        while len(words) < count:
            cut, first = self._words[rng.integers(len(self._words))]
            run = min(int(rng.integers(1, 3)), count - len(words))
            stop = min(first + run, len(cut.words))
            pieces.append(cut.samples[cut.edges[first] : cut.edges[stop]])
            words += cut.words[first:stop]
        return [*pieces, trailing_silence], words


def _group(cuts: list[Cut], key: Callable[[Cut], Hashable], sample_rate: int) -> dict[Hashable, Donors]:
    groups = collections.defaultdict(list)
    for cut in cuts:
        groups[key(cut)].append(cut)
    return {name: Donors(members, sample_rate) for name, members in groups.items()}


def _refuse_numeric_extras(corpus: Corpus) -> None:
    """A class holds for each word of its utterance. A number, such as a weight or a count of words, need not."""
    if not has_extras(corpus):
        return
    for utterance in corpus:
        for name, value in utterance.extras.items():
            if not isinstance(value, str):
                raise UserError(
                    f"The extra column {name!r} is not text ({utterance.origin}), so an utterance spliced from several "
                    "others has no value for it. Write classes as text, or pass --gin.Recipe.splicing=None."
                )


def _cut_into_words(
    corpus: Corpus, normalize: Callable[[str], str], read: Reader, sample_rate: int, skip_bad: bool
) -> list[Cut]:
    """Leaves out utterances without words, or too short for them."""
    frontend = LogMel(sample_rate, bins=40, normalization="utterance")
    decoded = []
    for utterance in parallel.progress(corpus, "Reading words to splice", "clips", len(corpus)):
        try:
            decoded.append((utterance, normalize(utterance.text).split(), read(utterance, sample_rate)))
        except UserError:
            if not skip_bad:  # Else the loader reports it.
                raise

    transcripts = [words for _, words, _ in decoded]
    clips = [samples for _, _, samples in decoded]
    alignments = _cached_alignments(frontend, clips, transcripts, sample_rate)
    cuts = []
    for (utterance, words, samples), spans in zip(decoded, alignments, strict=True):
        if spans is not None:
            middles_of_pauses = (spans[:-1, 1] + spans[1:, 0]) / 2
            frames = [spans[0, 0] - _MARGIN_FRAMES, *middles_of_pauses, spans[-1, 1] + _MARGIN_FRAMES]
            edges = np.clip(np.array(frames) * frontend.hop + frontend.lookahead / 2, 0, len(samples))
            extras = tuple(sorted(utterance.extras.items()))
            cuts.append(Cut(utterance.speaker, words, samples - samples.mean(), edges.astype(int).tolist(), extras))
    return cuts


def _cached_alignments(
    frontend: LogMel, clips: list[np.ndarray], transcripts: list[list[str]], sample_rate: int
) -> _Spans:
    digest = hashlib.sha256(json.dumps([sample_rate, transcripts, list(map(len, clips))]).encode())
    for samples in clips:
        digest.update(samples.tobytes())

    def align() -> Arrays:
        found = _align(frontend, clips, transcripts)
        aligned = [spans for spans in found if spans is not None]
        word_counts = np.array([0 if spans is None else len(spans) for spans in found], int)
        return {"spans": np.concatenate([np.zeros((0, 2), int), *aligned]), "word_counts": word_counts}

    stored = Cache("splicing", digest.hexdigest(), _ALIGNER_VERSION).get(align)
    by_clip = np.split(stored["spans"], np.cumsum(stored["word_counts"]))[:-1]
    return [spans if len(spans) else None for spans in by_clip]


def _align(frontend: LogMel, clips: list[np.ndarray], transcripts: list[list[str]]) -> _Spans:
    @tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
    def log_mel(samples: tf.Tensor) -> tf.Tensor:
        return frontend.unscaled(Padded(samples[None], tf.shape(samples))).values[0]

    _log.info("Finding the words in %s clips. Later starts take them from the cache.", f"{len(clips):,}")
    with tf.device("CPU"):
        log_mels = [log_mel(samples).numpy() for samples in parallel.progress(clips, "Computing features", "clips")]
    return align_words(log_mels, transcripts)


def join(pieces: Sequence[np.ndarray], fade: int) -> np.ndarray:
    """Fades each piece in and out: a join would click, and the click would give the boundary away."""
    joined = np.concatenate(pieces)
    ramp = np.linspace(0, 1, fade, dtype=np.float32)
    for piece in np.split(joined, np.cumsum([len(piece) for piece in pieces])[:-1]):
        piece[:fade] *= ramp[: len(piece)]
        piece[::-1][:fade] *= ramp[: len(piece)]
    return joined


class _Chain(NamedTuple):
    """An utterance's states: its words' in turn, with an optional silence before, between and after them."""

    states: np.ndarray
    words: np.ndarray
    """The place in the transcript of each state's word; -1 for silence."""


def align_words(log_mels: Sequence[np.ndarray], transcripts: Sequence[Sequence[str]]) -> _Spans:
    """For each utterance's [T, bins] features, its words' [first frame, frame after the last]; None if too short."""
    states, state_count = _states_of_words(transcripts)
    chains = [_chain(words, states) for words in transcripts]
    usable = [i for i, chain in enumerate(chains) if transcripts[i] and len(chain.states) <= len(log_mels[i])]
    usable.sort(key=lambda i: len(log_mels[i]))
    if not usable:
        return [None] * len(chains)
    features = {i: _cepstra(log_mels[i]) for i in usable}
    frames = np.concatenate(list(features.values()))
    paths = {i: _even_path(log_mels[i], chains[i]) for i in usable}
    sizes = [(i, len(features[i]), len(chains[i].states)) for i in usable]
    for _ in parallel.progress(range(_ROUNDS), "Aligning words", "rounds"):
        state_of_frame = np.concatenate([chains[i].states[paths[i]] for i in usable])
        mean, variance = _estimate(frames, state_of_frame, state_count)
        for group in _groups(sizes):
            scores = [_log_density(features[i], mean[chains[i].states], variance[chains[i].states]) for i in group]
            best_paths = _viterbi(scores, [chains[i] for i in group])
            paths.update(zip(group, best_paths, strict=True))
    return [_spans(chain.words[paths[i]]) if i in paths else None for i, chain in enumerate(chains)]


def _states_of_words(transcripts: Sequence[Sequence[str]]) -> tuple[dict[str, list[int]], int]:
    counts = collections.Counter(itertools.chain.from_iterable(transcripts))
    numbers: dict[tuple, int] = collections.defaultdict(itertools.count(_SILENCE + 1).__next__)
    states = {}
    for word, count in sorted(counts.items()):
        if count >= _COMMON:
            parts = range(min(4 + 2 * len(word), 14))
            states[word] = [numbers[word, "whole", part] for part in parts]
        else:
            states[word] = [numbers[letter, "letter", part] for letter, part in itertools.product(word, range(2))]
    return states, len(numbers) + 1


def _groups(sizes: Sequence[tuple[int, int, int]]) -> Iterator[list[int]]:
    """Cuts (utterance, frames, states), by rising frames, into groups whose padded tables are small."""
    group: list[int] = []
    widest = 0
    for index, frames, states in sizes:
        if group and (len(group) + 1) * frames * max(widest, states) > _GROUP_CELLS:
            yield group
            group = []
            widest = 0
        group.append(index)
        widest = max(widest, states)
    yield group


def _chain(words: Sequence[str], states: dict[str, list[int]]) -> _Chain:
    pairs = [(_SILENCE, -1)]
    for place, word in enumerate(words):
        pairs += [(state, place) for state in states[word]]
        pairs.append((_SILENCE, -1))
    return _Chain(*np.array(pairs).T)


def _cepstra(log_mel: np.ndarray) -> np.ndarray:
    """[T, 26]: 13 MFCCs and their deltas."""
    bins = log_mel.shape[1]
    dct = np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, np.arange(13)))
    cepstra = log_mel @ dct
    cepstra[:, 0] -= cepstra[:, 0].max()
    padded = np.pad(cepstra, [(2, 2), (0, 0)], mode="edge")
    return np.concatenate([cepstra, padded[4:] - padded[:-4]], axis=1)


def _even_path(log_mel: np.ndarray, chain: _Chain) -> np.ndarray:
    """The flat start: quiet frames are silence, and the words' states share the others evenly."""
    energy = log_mel.mean(axis=1)
    quiet, loud = np.percentile(energy, [5, 95])
    speech = energy >= quiet + 0.25 * (loud - quiet)
    spoken = np.flatnonzero(chain.words >= 0)
    places = (np.cumsum(speech) - 1) * len(spoken) // speech.sum()
    return np.where(speech, spoken[places], 0)


def _estimate(frames: np.ndarray, states: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each state's diagonal Gaussian. Those of rare words stay near the one of all frames."""
    counts = np.bincount(states, minlength=count)[:, None]

    def average(values: np.ndarray, prior: np.ndarray, strength: float) -> np.ndarray:
        sums = np.stack([np.bincount(states, column, count) for column in values.T], axis=1)
        return (sums + strength * prior) / (counts + strength)

    mean = average(frames, frames.mean(axis=0), 2)
    variance = average(np.square(frames - mean[states]), frames.var(axis=0) + 1e-6, 20)
    return mean, variance


def _log_density(frames: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    constant = np.sum(np.log(variance) + mean**2 / variance, axis=1)
    return frames @ (mean / variance).T - 0.5 * (frames**2 @ (1 / variance).T + constant)


def _viterbi(scores: Sequence[np.ndarray], chains: Sequence[_Chain]) -> list[np.ndarray]:
    """The best path through each [T, states] table. It stays, moves on by one, or hops over a silence."""
    length, width = np.max([table.shape for table in scores], axis=0)
    tables = np.full((length, len(scores), width), -np.inf)
    hop = np.full((len(scores), width), -np.inf)
    for row, (table, chain) in enumerate(zip(scores, chains, strict=True)):
        tables[: len(table), row, : table.shape[1]] = table
        hop[row, np.flatnonzero(chain.words[:-1] < 0) + 1] = 0
    best = np.full((length + 1, len(scores), width + 2), -np.inf)  # State s is in column s + 2.
    best[0, :, 2] = 0
    for before, after, table in zip(best, best[1:, :, 2:], tables, strict=False):
        np.add(before[:, :-2], hop, out=after)
        np.maximum(after, before[:, 1:-1], out=after)
        np.maximum(after, before[:, 2:], out=after)
        after += table
    paths = []
    for row, table in enumerate(scores):
        frames, states = table.shape
        paths.append(_trace_back(best[: frames + 1, row, : states + 2], hop[row]))
    return paths


def _trace_back(best: np.ndarray, hop: np.ndarray) -> np.ndarray:
    """Finds the moves again, on the one path that needs them. It ends in the last word or the silence after it."""
    states = best.shape[1] - 2
    path = [states - 2 + int(best[-1, -2:].argmax())]
    for before in best[-2:0:-1]:
        state = path[-1]
        hopped, moved, stayed = before[state : state + 3].tolist()
        options = stayed, moved, hopped + hop[state]
        path.append(state - options.index(max(options)))
    return np.array(path[::-1])


def _spans(word_of_frame: np.ndarray) -> np.ndarray:
    frames = (np.flatnonzero(word_of_frame == place) for place in range(word_of_frame.max() + 1))
    return np.array([[each[0], each[-1] + 1] for each in frames])
