"""Large tensors in memory pages of their own.

glibc cannot reuse the aligned blocks that TensorFlow's own copies leave, so a model would take twice its size.
"""

import math
import mmap
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

_LARGE = 1 << 16  # Numbers in a weight.


def is_large(shape: Sequence[int]) -> bool:
    return math.prod(shape) >= _LARGE


def assign_large(weight: keras.Variable, array: np.ndarray) -> None:
    """Does what `weight.assign(array)` does, but with one copy, which then is the weight's memory."""
    if not is_large(array.shape) or array.dtype != np.float32:
        weight.assign(array)
        return
    pages = _own_pages(array.shape, weight.dtype)
    columns = array.shape[-1] if array.flags.c_contiguous else 8  # A transposition in strips stays in the cache.
    for first in range(0, array.shape[-1], columns):
        pages[..., first : first + columns] = array[..., first : first + columns]
    weight.assign(_as_tensor(pages))


def lazy_zeros(shape: Sequence[int], dtype: str) -> tf.Tensor:
    """Zeros that, if they are many, take no memory until they are written."""
    return _as_tensor(_own_pages(shape, dtype)) if is_large(shape) else tf.zeros(shape, dtype)


def _own_pages(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Zeros outside the heap. They take memory once they are written, and give it back when they are freed."""
    kind = tf.as_dtype(dtype)
    pages = mmap.mmap(-1, kind.size * math.prod(shape), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, kind.as_numpy_dtype).reshape(shape)


def _as_tensor(pages: np.ndarray) -> tf.Tensor:
    """Shares the array's memory. NumPy cannot hand bfloat16 over, so all types travel as integers."""
    bits = tf.experimental.dlpack.from_dlpack(pages.view(f"i{pages.itemsize}").__dlpack__())
    return tf.bitcast(bits, tf.as_dtype(pages.dtype))
