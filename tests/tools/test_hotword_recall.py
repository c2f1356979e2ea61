from rnnt.scoring.wer import Scored
from tools.hotword_recall import count


def test_a_phrase_is_recalled_only_whole_and_in_its_place():
    pairs = [
        ("to new york now", "to new york"),
        ("new york", "new uh york"),
        ("rome is far from here", "home is far from rome"),
        ("rome rome", "rome"),
    ]
    alignments = [Scored("id", None, *pair, loss=0.0).alignment for pair in pairs]
    assert count(alignments, ["new york", "rome", "rome"]) == (5, 2, 1)
