"""New training utterances, made of a small corpus's own words."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import gin
import numpy as np
import tensorflow as tf

from rnnt.config.ranges import BelowOne
from rnnt.data.audio import read_utterance
from rnnt.data.corpus import Corpus, Utterance, has_extras
from rnnt.data.loader import Reader
from rnnt.data.splicing.cache import cached_spans
from rnnt.data.splicing.word_hmm import align_words
from rnnt.errors import UserError
from rnnt.features import LogMel
from rnnt.structs import Padded
from rnnt.system import parallel

_log = logging.getLogger(__name__)

_FADE_SECONDS = 0.002
_SILENCE_SECONDS = 0.25
_MARGIN_FRAMES = 3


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
@dataclasses.dataclass
class Splicing:
    """Adds training utterances that are joined from the corpus's own words, in random orders.

    On a few hours of speech or less, a model memorises the sentences and ignores the audio. Splicing prevents that.

    Attributes:
        share: The share of an epoch's utterances that are new. The corpus's own are drawn as often as before.
            0 turns splicing off.
        utterances: How many different new utterances are made.
        words: The fewest and the most words in one.
        max_hours: The most audio that words are taken from. It is kept in memory, and its alignment is cached.

    Raises:
        UserError: If a setting is out of range.
    """

    share: BelowOne = 0.75
    utterances: int = 30000
    words: tuple[int, int] = (2, 9)
    max_hours: float = 2.0

    def __post_init__(self) -> None:
        if not (0 <= self.share < 1 and self.utterances >= 1 and 1 <= self.words[0] <= self.words[1]):
            raise UserError("Splicing needs a share between 0 and 1, utterances, and words such as (2, 9).")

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
        donors = corpus.select(np.sort(order[np.cumsum(corpus.durations[order]) <= 3600 * self.max_hours]))
        _log.info("Splicing %s new utterances from the words of %s.", f"{self.utterances:,}", f"{len(donors):,}")
        cuts = _cut_into_words(donors, normalize, read, sample_rate, skip_bad)
        if not cuts:
            raise UserError("No utterance could be cut into words for splicing. Pass --gin.Recipe.splicing=None.")
        by_voice = _group(cuts, lambda cut: (cut.speaker, cut.extras), sample_rate)
        by_extras = _group(cuts, lambda cut: cut.extras, sample_rate)
        rows, pieces = [], {}
        for number in parallel.progress(range(self.utterances), "Splicing", "utterances"):
            # Half keep one voice; the others change it from word to word.
            cut = cuts[rng.integers(len(cuts))] if number % 2 or len(by_extras) > 1 else cuts[0]
            source = by_voice[cut.speaker, cut.extras] if number % 2 else by_extras[cut.extras]
            name = f"spliced-{number}"
            pieces[name], words = source.draw(int(rng.integers(self.words[0], self.words[1] + 1)), rng)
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
        self._cuts, self._silence = cuts, round(_SILENCE_SECONDS * sample_rate)
        self._words = [(cut, place) for cut in cuts for place in range(len(cut.words))]

    def draw(self, count: int, rng: np.random.Generator) -> tuple[list[np.ndarray], list[str]]:
        """The pieces and words of an utterance: runs of one or two words, between the silences of one donor."""
        frame, words = self._cuts[int(rng.integers(len(self._cuts)))], list[str]()
        pieces = [frame.samples[: frame.edges[0]][-self._silence :]]
        while len(words) < count:
            cut, first = self._words[rng.integers(len(self._words))]
            stop = min(first + min(int(rng.integers(1, 3)), count - len(words)), len(cut.words))
            pieces.append(cut.samples[cut.edges[first] : cut.edges[stop]])
            words += cut.words[first:stop]
        return [*pieces, frame.samples[frame.edges[-1] :][: self._silence]], words


def _group(cuts: list[Cut], key: Callable[[Cut], Hashable], sample_rate: int) -> dict[Hashable, Donors]:
    groups = collections.defaultdict(list)
    for cut in cuts:
        groups[key(cut)].append(cut)
    return {name: Donors(members, sample_rate) for name, members in groups.items()}


def _refuse_numeric_extras(corpus: Corpus) -> None:
    """A class holds for each word of its utterance. A number, such as a weight or a count of words, need not."""
    for utterance in corpus if has_extras(corpus) else ():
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
    frontend, decoded = LogMel(sample_rate, bins=40, normalization="utterance"), []
    for utterance in parallel.progress(corpus, "Reading words to splice", "clips", len(corpus)):
        try:
            decoded.append((utterance, normalize(utterance.text).split(), read(utterance, sample_rate)))
        except UserError:
            if not skip_bad:  # Else the loader reports it.
                raise

    transcripts, clips = [words for _, words, _ in decoded], [samples for _, _, samples in decoded]
    alignments = cached_spans(clips, transcripts, sample_rate, lambda: _align(frontend, clips, transcripts))
    cuts = []
    for (utterance, words, samples), spans in zip(decoded, alignments, strict=True):
        if spans is not None:
            frames = [spans[0, 0] - _MARGIN_FRAMES, *(spans[:-1, 1] + spans[1:, 0]) / 2, spans[-1, 1] + _MARGIN_FRAMES]
            edges = np.clip(np.array(frames) * frontend.hop + frontend.lookahead / 2, 0, len(samples))
            extras = tuple(sorted(utterance.extras.items()))
            cuts.append(Cut(utterance.speaker, words, samples - samples.mean(), edges.astype(int).tolist(), extras))
    return cuts


def _align(frontend: LogMel, clips: list[np.ndarray], transcripts: list[list[str]]) -> list[np.ndarray | None]:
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
