import keras
import numpy as np

from rnnt.models import Linear
from rnnt.module import Module, named_weights, uninitialized
from rnnt.ops.devices import assign_large
from rnnt.ops.random import keyed_uniform


class Nested(Module):
    def __init__(self):
        super().__init__("nested")
        self.stack = [Linear("same", 1, 1, bias=False), {"inner": keras.layers.Dense(1)}]
        self.stack[1]["inner"].build([1, 1])
        self.again = self.stack[0]
        self.add_weight(shape=[1], name="loose")


def test_weights_are_named_by_attribute_whatever_was_built_before():
    for _ in range(2):
        assert set(named_weights(Nested())) == {"stack/0/kernel", "stack/1/inner/kernel", "stack/1/inner/bias", "loose"}


def test_a_large_weight_starts_empty_and_takes_a_copy_of_any_array():
    with uninitialized():
        kernel = Linear("large", 300, 301).kernel
    assert not kernel.numpy().any() and Linear("usual", 2, 2).kernel.numpy().all()
    values = np.random.default_rng(0).normal(size=(301, 300)).astype("f")
    for array in (values.T, values.reshape(300, 301)):
        expected = array.copy()
        assign_large(kernel, array)
        values += 1
        kernel.assign_add(expected)
        np.testing.assert_array_equal(kernel.numpy(), 2 * expected)


def test_keyed_numbers_are_uniform_and_unrelated_between_keys_columns_and_streams():
    keys = np.arange(20000, dtype=np.int32)
    first = keyed_uniform(keys, 4).numpy()
    assert np.abs(np.histogram(first, 10, (0, 1))[0] / first.size - 0.1).max() < 0.005
    columns = np.column_stack([first, keyed_uniform(keys + 1, 4), keyed_uniform(keys, 4, stream=1)])
    assert np.abs(np.corrcoef(columns.T) - np.eye(12)).max() < 0.03
    np.testing.assert_array_equal(keyed_uniform(keys[5:7], 2), first[5:7, :2])
