import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnt.data.corpus import Corpus, Utterance

UTTERANCES = st.builds(
    Utterance,
    st.text(),
    st.text("ab/é\udc80"),
    st.floats(0, 1e4),
    st.text(),
    st.none() | st.floats(0, 1e4),
    st.none() | st.integers(0, 63),
    st.none() | st.text(min_size=1),
    st.text("a, 1"),
    st.none() | st.tuples(st.integers(0, 2**40), st.integers(0, 2**33)),
    st.dictionaries(st.text(), st.text() | st.integers() | st.floats(allow_nan=False), max_size=2),
    st.none(),
)
THREE = [Utterance(name, f"/x/{name}.wav", index + 1.0, name * index) for index, name in enumerate("abé")]


@given(st.lists(UTTERANCES, max_size=6))
def test_a_corpus_behaves_like_the_list_it_was_made_from(utterances):
    corpus = Corpus(utterances)
    assert list(corpus) == utterances
    assert list(corpus[::-2]) == utterances[::-2]
    assert list(corpus.texts()) == [utterance.text for utterance in utterances]
    assert corpus.text_lengths.tolist() == [len(utterance.text) for utterance in utterances]
    assert corpus.durations.tolist() == [utterance.duration for utterance in utterances]


def test_select_composes_and_carries_repeats():
    corpus = Corpus(THREE).with_repeats([0.5, 1, 1.5]).select([2, 0, 2]).select(np.array([True, True, False]))
    assert list(corpus) == [THREE[2], THREE[0]]
    assert corpus[-1] == THREE[0]
    assert corpus.repeats.tolist() == [1.5, 0.5]
    assert len(corpus.select([])) == 0
    with pytest.raises(IndexError):
        corpus[2]


def test_the_fingerprint_sees_content_and_order_but_not_place():
    def changed(**fields):
        return Corpus([*THREE[:2], THREE[2]._replace(**fields)]).fingerprint()

    assert changed(audio_filepath="/y", origin="elsewhere", record=(0, 9)) == changed()
    others = [changed(id="z"), changed(duration=3.001), changed(text="z"), changed(id="éé", text="é")]
    others += [Corpus(THREE[::-1]).fingerprint(), Corpus(THREE).with_repeats(2).fingerprint()]
    assert len({changed(), *others}) == 7
