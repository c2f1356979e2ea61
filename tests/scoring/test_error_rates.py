from rnnt.scoring.error_rates import Scored, summarize


def test_errors_are_pooled_over_words_not_averaged_over_utterances():
    pairs = [("a b c d", "a x c"), ("e", "e"), ("", "oh")]
    scores = summarize([Scored("id", None, *pair, loss=float(i)) for i, pair in enumerate(pairs)])
    assert scores == {"loss": 1.0, "wer": 3 / 5, "cer": 5 / 8, "utterances": 3, "words": 5}
