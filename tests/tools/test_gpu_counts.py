"""The counts of small graphs, worked out by hand from TensorFlow's kernels."""

import os

import pytest
import tensorflow as tf

from rnnt.ops.devices import device_type, under_xla
from tools.gpu_counts import XLA_OPTION, kernels
from tools.gpu_counts.counting import count, simulated_gpu

pytestmark = pytest.mark.skipif(not kernels.has_gpu_kernels(), reason="this TensorFlow registers no GPU kernels")
RESULT = 1  # Reading a call's results is a wait.


def counted(function, *arguments, warm_ups=0):
    with simulated_gpu():
        traced, tensors = tf.function(function, autograph=False), [tf.identity(each) for each in arguments]
        for _ in range(warm_ups):
            traced(*tensors)
        return count(lambda: traced(*tensors))


def totals(counts):
    return counts.launches.total(), counts.waits.total(), counts.no_kernel.total()


def doubling(x, limit):
    return tf.while_loop(lambda x: x < limit, lambda x: [x + x], [x])[0]


def sines(x, turns, **options):
    return tf.while_loop(lambda i, _: i < turns, lambda i, x: (i + 1, tf.sin(x)), (0, x), **options)[1]


def test_arithmetic_launches_and_reshaping_does_not():
    assert totals(counted(lambda x, shape: tf.reshape(tf.sin(x), shape) * x, [1.0, 2.0], [2, 1])) == (2, RESULT, 0)


def test_onednns_forms_of_ops_count_as_the_plain_ones():
    def convolved(x):
        y = tf.nn.bias_add(tf.nn.conv2d(x, x, 1, "VALID"), tf.reshape(x, [-1])[:1])
        return tf.transpose(tf.nn.softmax(y @ y), [0, 2, 1, 3]) @ y

    assert totals(counted(convolved, [[[[1.0]]]]))[1:] == (RESULT, 0)


def test_int32_arithmetic_stays_on_the_host_until_an_op_needs_it_on_the_gpu():
    assert totals(counted(lambda x, n: tf.fill([n * n + n], x), 1.0, 2)) == (1, RESULT, 0)
    counts = counted(lambda x, n: tf.fill([tf.bitwise.bitwise_xor(n * n, n)], x), 1.0, 2)
    assert totals(counts) == (2, 1 + RESULT, 0) and counts.uploads.total() == 2


def test_ops_that_are_pinned_to_the_host_launch_nothing():
    def pinned(x, n):
        with tf.device("CPU:0"):
            size, cosine = tf.bitwise.bitwise_xor(n * n, n), tf.cos(x)
        return tf.fill([size], cosine)

    assert totals(counted(pinned, 1.0, 2)) == (1, 1 + RESULT, 0)


def test_an_op_with_no_gpu_kernel_is_named_and_its_readers_share_one_copy():
    def to_text_and_back(x):
        y = tf.sin(x)
        return tf.strings.to_number(tf.strings.as_string(y)) + tf.strings.to_number(tf.strings.as_string(y, 2))

    counts = counted(to_text_and_back, 1.0)
    assert totals(counts) == (2, 1 + RESULT, 4) and counts.no_kernel["top: AsString(float32)"] == 2


def test_an_output_whose_size_depends_on_values_is_a_wait():
    assert totals(counted(lambda x: tf.where(x > 0), [1.0, -1.0])) == (2, 1 + RESULT, 0)


def test_a_counted_loop_waits_for_nothing_even_after_it_has_been_timed_as_cheap():
    counts = counted(sines, 1.0, 300, warm_ups=3)
    assert totals(counts) == (300, RESULT, 0) and counts.turns.total() == 300


def test_a_loop_waits_for_each_test_that_the_gpu_computes():
    assert totals(counted(doubling, 1.0, 100.0)) == (7 + 8, 8 + RESULT, 0)
    # `maximum_iterations` joins two of the host's comparisons with a LogicalAnd, which only the GPU has.
    assert totals(counted(lambda x, n: sines(x, n, maximum_iterations=n), 1.0, 5)) == (5 + 6, 6 + RESULT, 0)


def test_a_test_that_is_carried_from_turn_to_turn_is_a_wait_too():
    def carried(x):
        return tf.while_loop(lambda _, going: going, lambda x, _: (x + x, x < 10.0), (x, x > 0))[0]

    assert totals(counted(carried, 1.0)) == (1 + 2 * 5, 6 + RESULT, 0)


def test_nested_loops_and_branches_count_only_what_ran():
    def nested(x, turns):
        def body(i, y):
            return i + 1, tf.cond(i < 2, lambda: doubling(y / y, 5.0), lambda: tf.cos(y))

        return tf.while_loop(lambda i, _: i < turns, body, (0, x))[1]

    assert totals(counted(nested, 1.0, 5)) == (2 * (1 + 3 + 4) + 3, 2 * 4 + RESULT, 0)
    assert totals(counted(nested, 1.0, 0)) == (0, RESULT, 0)


@pytest.mark.skipif(XLA_OPTION.split("=", 1)[1] not in os.environ.get("XLA_FLAGS", ""), reason="XLA hides small loops")
def test_xla_waits_for_a_loops_tests_unless_it_knows_the_number_of_turns():
    unknown = counted(lambda x: tf.function(doubling, jit_compile=True)(x, 100.0), 1.0)
    known = counted(lambda x: tf.function(sines, jit_compile=True)(x, 9), 1.0)
    assert (totals(unknown), unknown.turns.total()) == ((0, 8 + RESULT, 0), 7)
    assert (totals(known), known.turns.total()) == ((0, RESULT, 0), 9) and known.xla_kernels.total() >= 9


def test_calls_and_eager_ops_add_up():
    with simulated_gpu():
        first, x = tf.function(lambda x: tf.sin(x), autograph=False), tf.identity(1.0)
        second = tf.function(lambda x: tf.sin(tf.cos(x)), autograph=False)
        assert totals(count(lambda: second(first(first(x)) + x))) == (2 + 1 + 2, 3 * RESULT, 0)


def test_traced_code_knows_its_device():
    seen = []

    def note():
        seen.append((device_type(), under_xla()))
        with tf.device("CPU:0"):
            seen.append(device_type())

    with simulated_gpu():
        tf.function(note).get_concrete_function()
        tf.function(lambda: tf.cond(tf.constant(True), note, note), jit_compile=True).get_concrete_function()
    note()
    assert seen == [("GPU", False), "CPU", *[("GPU", True), "CPU"] * 2, ("CPU", False), "CPU"]
