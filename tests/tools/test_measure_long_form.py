from tools.measure_long_form import compare


def test_a_dropped_and_a_doubled_sentence_show():
    scores = compare([list("abcdefg"), list("xyz")], [list("aefh"), list("xyxyz")])
    assert scores == {"wer": 0.6, "longest_deletion": 3, "longest_insertion": 2}
