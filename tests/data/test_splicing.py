import itertools

import numpy as np
import pytest

from rnnt.data import splicing
from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from rnnt.data.splicing import Cut, Donors, Splicing, align_words, join
from rnnt.errors import UserError


@pytest.mark.parametrize("letters_a_word", [1, 4], ids=["common words", "rare words"])
def test_planted_word_boundaries_are_found_from_a_flat_start(letters_a_word):
    rng = np.random.default_rng(0)
    letters = {letter: 6 + 2 * rng.normal(size=(3 if letters_a_word == 1 else 2, 20)) for letter in "abcdefg"}
    sounds = {
        "".join(word): np.concatenate([letters[letter] for letter in word])
        for word in itertools.permutations(letters, letters_a_word)
    }
    features, transcripts, truths = [], [], []
    for _ in range(80):
        words, frames, spans = list(rng.choice(list(sounds), rng.integers(1, 5))), [np.zeros(20)] * 8, []
        for word in words:
            start = len(frames)
            frames += list(np.repeat(sounds[word], rng.integers(5, 9, len(sounds[word])), axis=0))
            spans.append([start, len(frames)])
            frames += [np.zeros(20)] * rng.choice([0, 6])
        features.append(np.array(frames) + rng.normal(0, 0.3, (len(frames), 20)))
        transcripts.append(words)
        truths += spans
    *found, too_short = align_words([*features, features[0][:3]], [*transcripts, ["a"]])
    assert too_short is None
    assert np.mean(np.abs(np.concatenate(found) - truths) <= 2) > 0.95


def test_a_spliced_clip_says_what_its_transcript_says():
    levels = [[1, 2, 3], [4, 5]]
    cuts = [
        Cut(None, list(map(str, row)), np.repeat([0.0, *row, 0.0], 200), 200 * np.arange(1, len(row) + 2))
        for row in levels
    ]
    for seed in range(10):
        pieces, words = Donors(cuts, 800).draw(6, np.random.default_rng(seed))
        samples = join(pieces, fade=16)
        assert samples[100::200].tolist() == [0, *map(int, words), 0] and len(words) == 6
        assert np.abs(np.diff(samples)).max() <= 1  # Only within a run of two words is there a step.


@pytest.mark.parametrize("sample_rate", [8000, 16000])
def test_new_utterances_follow_from_the_seed_and_take_their_share(sample_rate):
    corpus = load_corpus("rnnt://demo/train.jsonl")[:12]
    first, again, other = (Splicing(0.6, 30).extend(corpus, str.lower, sample_rate, seed) for seed in (0, 0, 1))
    assert first.corpus.fingerprint() == again.corpus.fingerprint() != other.corpus.fingerprint()
    assert list(first.corpus[:12]) == list(corpus)
    assert first.corpus.repeats[12:].sum() / first.corpus.repeats.sum() == pytest.approx(0.6)
    for utterance in first.corpus[11:]:
        assert len(first.reader(read_utterance)(utterance, sample_rate)) / sample_rate == pytest.approx(
            utterance.duration, abs=0.01
        )


def test_words_are_aligned_again_only_if_the_audio_or_the_text_changed(monkeypatch, private_cache):
    corpus, calls = load_corpus("rnnt://demo/train.jsonl")[:3], []
    monkeypatch.setattr(splicing, "align_words", lambda *arguments: calls.append(1) or align_words(*arguments))

    def splice(normalize=str.lower, read=read_utterance):
        return Splicing(0.6, 9).extend(corpus, normalize, 16000, 0, read=read).corpus.fingerprint()

    first = splice()
    assert (splice(), len(calls)) == (first, 1)
    next(private_cache.glob("rnnt/splicing/*")).write_text("[[[1, 2")
    assert (splice(), len(calls)) == (first, 2)
    splice(normalize=str.upper)
    splice(read=lambda *arguments: read_utterance(*arguments)[::-1])
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"utterances": 0}, "at least 1"), ({"words": (0, 3)}, "at least 1"), ({"words": (4, 3)}, "Swap them")],
)
def test_wrong_settings(settings, message):
    with pytest.raises(UserError, match=message):
        Splicing(**settings)
