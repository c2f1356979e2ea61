"""cuDNN's LSTM, which has no CPU kernel, in NumPy: one layer in one direction, from the equations in its manual.

Its parameters are one vector: the input's four [units, inputs] matrices, the state's four [units, units] matrices,
and a bias for each of the eight. The gates are in the order input, forget, candidate, output.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Within it `tf.raw_ops.CudnnRNNV3` is one op that runs on a CPU, and its gradient is another."""
    with mock.patch.object(tf.raw_ops, "CudnnRNNV3", _stand_in):
        yield


def _stand_in(
    *,
    input: tf.Tensor,
    input_h: tf.Tensor,
    input_c: tf.Tensor,
    params: tf.Tensor,
    sequence_lengths: tf.Tensor,
    rnn_mode: str,
    is_training: bool,
    time_major: bool,
) -> tuple[Any, ...]:
    if rnn_mode != "lstm" or time_major:
        raise NotImplementedError("Only a batch-major LSTM, whose rows all have the full length, has a stand-in.")

    @tf.custom_gradient
    def differentiable(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Callable]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            if not is_training:
                raise ValueError("cuDNN keeps nothing for a gradient unless is_training is set.")
            dense = [*map(tf.convert_to_tensor, upstream)]
            return _op("CudnnRNNBackpropV3", _backward, [*inputs, *dense], [each.shape for each in inputs])

        shapes = [[*input.shape[:2], input_h.shape[2]], input_h.shape, input_c.shape]
        return _op("CudnnRNNV3", _forward, list(inputs), shapes), gradient

    return *differentiable(input, input_h, input_c, params), None, None


def _op(name: str, function: Callable, inputs: list[tf.Tensor], shapes: list) -> list[tf.Tensor]:
    dtype = inputs[0].dtype
    if any(each.dtype != dtype for each in inputs):
        raise TypeError(f"{name} takes tensors of one type.")

    def in_float64(*arrays: np.ndarray) -> list[np.ndarray]:
        results = function(*(array.astype(np.float64) for array in arrays))
        return [result.astype(dtype.as_numpy_dtype) for result in results]

    results = tf.numpy_function(in_float64, inputs, [dtype] * len(shapes), stateful=False, name=name)
    return [tf.ensure_shape(result, shape) for result, shape in zip(results, shapes, strict=True)]


def _unpack(params: np.ndarray, inputs: int, units: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    w, r, biases = np.split(params, [4 * units * inputs, 4 * units * (inputs + units)])
    return w.reshape(4 * units, inputs), r.reshape(4 * units, units), biases.reshape(2, 4 * units).sum(0)


def _steps(x: np.ndarray, h: np.ndarray, c: np.ndarray, params: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """For each step of [B, T, inputs] `x`, from [B, 1, units] states: the state before it, its gates, and after it."""
    w, r, bias = _unpack(params, x.shape[2], h.shape[2])
    h, c = h.squeeze(1), c.squeeze(1)
    for frame in x.swapaxes(0, 1):
        i, f, g, o = np.split(frame @ w.T + h @ r.T + bias, 4, axis=1)
        (i, f, o), g = (1 / (1 + np.exp(-gate)) for gate in (i, f, o)), np.tanh(g)
        before, c = (h, c), f * c + i * g
        h = o * np.tanh(c)
        yield *before, i, f, g, o, h, c


def _forward(*inputs: np.ndarray) -> list[np.ndarray]:
    steps = list(_steps(*inputs))
    return [np.stack([step[-2] for step in steps], axis=1), steps[-1][-2][:, None], steps[-1][-1][:, None]]


def _backward(*arrays: np.ndarray) -> list[np.ndarray]:
    x, h, c, params, to_y, to_h, to_c = arrays
    w, r, bias = _unpack(params, x.shape[2], h.shape[2])
    to_x, to_w, to_r, to_bias = map(np.zeros_like, (x, w, r, bias))
    to_h, to_c = to_h[:, 0], to_c[:, 0]
    for t, (old_h, old_c, i, f, g, o, _, new_c) in reversed(list(enumerate(_steps(x, h, c, params)))):
        to_h, squashed = to_h + to_y[:, t], np.tanh(new_c)
        to_c = to_c + to_h * o * (1 - squashed**2)
        by_gate = to_c * g * i * (1 - i), to_c * old_c * f * (1 - f), to_c * i * (1 - g**2)
        to_gates = np.concatenate([*by_gate, to_h * squashed * o * (1 - o)], axis=1)
        to_x[:, t], to_h, to_c = to_gates @ w, to_gates @ r, to_c * f
        to_w, to_r, to_bias = to_w + to_gates.T @ x[:, t], to_r + to_gates.T @ old_h, to_bias + to_gates.sum(0)
    return [to_x, to_h[:, None], to_c[:, None], np.concatenate([to_w.ravel(), to_r.ravel(), to_bias, to_bias])]
