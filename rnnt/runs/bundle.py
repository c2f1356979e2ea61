"""Named arrays in TensorFlow's tensor-bundle format: an index, and data files in which each array has a checksum.

TensorFlow writes bundles and reads local ones. From remote storage we fetch only the wanted arrays' bytes, which takes
reading the index ourselves. It is a LevelDB table, uncompressed, from each array's name to its place.
"""

import struct
from collections.abc import Callable, Iterator, Mapping

import google_crc32c
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from rnnt.data.tfrecord import masked
from rnnt.system import files
from rnnt.system.parallel import thread_map
from rnnt.system.stores import as_os_error

Arrays = dict[str, np.ndarray]
_Span = list[tuple[str, BundleEntryProto]]
"""Arrays that follow each other in one data file."""

_SHARD_BYTES = 1 << 28  # TensorFlow copies what it writes, so a large bundle is written in several files.
_REQUEST_BYTES, _REQUESTS = 1 << 25, 4
_FOOTER_BYTES, _MAGIC = 48, struct.pack("<Q", 0xDB4775248B80FB57)


class DamagedBundle(Exception):
    """A bundle's files are missing, cut short or altered."""


def write_bundle(prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes local files. Looks each array up once, and holds only one shard of them at a time."""

    def write(path: str, tensors: dict[str, tf.Tensor]) -> str:
        names, values = list(tensors), list(tensors.values())
        tf.raw_ops.SaveV2(prefix=path, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values)
        return path

    shards: list[str] = []
    tensors: dict[str, tf.Tensor] = {}
    size = 0
    with as_os_error(prefix), tf.device("CPU"):
        for name, array in arrays.items():
            if size >= _SHARD_BYTES:
                shards.append(write(f"{prefix}_part{len(shards)}", tensors))
                tensors, size = {}, 0
            tensors[name] = tf.constant(array)
            size += np.asarray(array).nbytes
        if not shards:
            write(prefix, tensors)
            return
        shards.append(write(f"{prefix}_part{len(shards)}", tensors))
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=prefix, delete_old_dirs=False)


def read_bundle(prefix: str, wanted: Callable[[str], bool]) -> Arrays:
    """Returns the arrays whose names are `wanted`.

    Raises:
        DamagedBundle: If the files are not as they were written.
        OSError: If remote storage does not answer, which says nothing about the files.
    """
    try:
        if files.is_remote(prefix):
            return _fetch(prefix, wanted)
        reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map() if wanted(name)}
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError, FileNotFoundError) as error:
        raise DamagedBundle(str(error).splitlines()[0]) from error


def _fetch(prefix: str, wanted: Callable[[str], bool]) -> Arrays:
    index = dict(_table(files.read_bytes(f"{prefix}.index")))
    count = BundleHeaderProto.FromString(index.pop(b"")).num_shards
    entries = [(key.decode(), BundleEntryProto.FromString(value)) for key, value in index.items()]
    spans = list(_spans([each for each in entries if wanted(each[0])]))
    paths = {shard: f"{prefix}.data-{shard:05d}-of-{count:05d}" for shard in {span[0][1].shard_id for span in spans}}
    sizes = {shard: files.size(path) for shard, path in paths.items()}

    def fetch(span: _Span) -> Arrays:
        shard, start, end = span[0][1].shard_id, span[0][1].offset, span[-1][1].offset + span[-1][1].size
        if end > sizes[shard]:
            raise DamagedBundle(f"{paths[shard]} is cut short")
        data = files.read_range(paths[shard], start, end - start)
        return {name: _array(name, at, data[at.offset - start : at.offset - start + at.size]) for name, at in span}

    parts = thread_map(fetch, spans, _REQUESTS, ahead=_REQUESTS)
    return {name: array for part in parts for name, array in part.items()}


def _spans(entries: _Span) -> Iterator[_Span]:
    """Groups neighbours, so that one request fetches them and nothing else."""
    span: _Span = []
    for name, entry in sorted(entries, key=lambda each: (each[1].shard_id, each[1].offset, each[1].size)):
        if span:
            first, last = span[0][1], span[-1][1]
            follows = (entry.shard_id, entry.offset) == (last.shard_id, last.offset + last.size)
            if not follows or entry.offset - first.offset >= _REQUEST_BYTES:
                yield span
                span = []
        span.append((name, entry))
    if span:
        yield span


def _array(name: str, entry: BundleEntryProto, data: bytes) -> np.ndarray:
    if _checksum(data) != struct.pack("<I", entry.crc32c):
        raise DamagedBundle(f"the checksum of {name} is wrong")
    flat = np.frombuffer(data, tf.as_dtype(entry.dtype).as_numpy_dtype)
    return flat.reshape([axis.size for axis in entry.shape.dim]).copy()


def _table(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of a table. Its footer locates a block whose values locate the other blocks."""
    if not content.endswith(_MAGIC):
        raise DamagedBundle("its index is cut short")
    (_, _, *place), _ = _varints(content, len(content) - _FOOTER_BYTES, 4)
    for _, value in _block(content, *place):
        yield from _block(content, *_varints(value, 0, 2)[0])


def _block(content: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each key is stored as what it adds to a prefix of the one before. An array of offsets ends the block."""
    end = start + size
    if _checksum(content[start : end + 1]) != content[end + 1 : end + 5]:  # It covers the compression's byte too.
        raise DamagedBundle("the checksum of its index is wrong")
    (offsets,) = struct.unpack_from("<I", content, end - 4)
    key, at = b"", start
    while at < end - 4 * (offsets + 1):
        (shared, added, length), at = _varints(content, at, 3)
        key = key[:shared] + content[at : at + added]
        at += added + length
        yield key, content[at - length : at]


def _checksum(data: bytes) -> bytes:
    return masked(google_crc32c.value(data))


def _varints(content: bytes, at: int, count: int) -> tuple[list[int], int]:
    """Reads integers that are stored in groups of seven bits. Returns them, and the position after them."""
    values = []
    for _ in range(count):
        value = shift = 0
        while True:
            value, shift, at = value | (content[at] & 0x7F) << shift, shift + 7, at + 1
            if content[at - 1] < 0x80:
                break
        values.append(value)
    return values, at
