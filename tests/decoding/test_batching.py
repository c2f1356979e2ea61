import hypothesis
import numpy as np
from hypothesis import strategies

from rnnt.data.plan import batches_by_length


@hypothesis.given(strategies.lists(strategies.floats(0.1, 70), max_size=80).map(np.array))
def test_every_utterance_is_in_one_batch_that_fits_and_has_little_padding(seconds):
    batches = batches_by_length(seconds, 60)
    assert sorted(index for batch in batches for index in batch) == list(range(len(seconds)))
    for batch in batches:
        padded = len(batch) * seconds[batch].max()
        assert (padded <= 60 or len(batch) == 1) and padded - seconds[batch].sum() <= 2 + 1e-9


def test_a_batch_ends_early_only_to_spare_padding():
    seconds = np.array([1, 20, 1.1, 19, 1])
    assert [batch.tolist() for batch in batches_by_length(seconds, 100)] == [[1, 3], [2, 0, 4]]
    assert len(batches_by_length(seconds, 100, static_shapes=True)) == 1
    assert len(batches_by_length(seconds, 100, np.full(5, 8000), static_shapes=True)) == 3
