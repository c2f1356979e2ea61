"""A folder of checkpoints: named arrays in TensorFlow's tensor-bundle format.

Step N is `step-N.index` and `step-N.data-*`, in which every array has a checksum, and the marker `step-N.json`.
The marker is written last and removed first, so a checkpoint without one does not exist.
"""

import collections
import concurrent.futures
import hashlib
import json
import logging
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from rnnt.data.tfrecord import masked
from rnnt.errors import Failure, UserError
from rnnt.fine_tuning import lora
from rnnt.system import files
from rnnt.system.files import as_os_error
from rnnt.system.parallel import thread_map

_log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


_FILE = re.compile(r"step-(\d+)[._](.*)")


class DamagedCheckpoint(UserError):
    """A checkpoint's files are missing, cut short or altered."""


class Checkpoints:
    """Saves, ranks, prunes and reads the checkpoints in `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """The committed checkpoints, oldest first."""
        return sorted(step for step, suffix, _ in self._files() if suffix == "json")

    def save(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Writes a checkpoint of named arrays. If that fails it raises a `Failure`, and leaves none for this step."""
        prefix = self._prefix(step)
        try:
            files.make_dirs(self.folder)
            self._remove(step)
            with files.staging(self.folder) as local:
                write_bundle(os.path.join(local, os.path.basename(prefix)), arrays)
            for path in self._paths(step):
                files.sync(path)
            self.annotate(step, {})
        except OSError as error:
            self._remove(step)
            raise Failure(
                f"Could not save {prefix}: {error}\n"
                "Earlier checkpoints are whole. Free some space, and run the same command again."
            ) from error

    def annotate(self, step: int, score: Mapping[str, Any]) -> None:
        """Records a checkpoint's scores, the fingerprint of the `data` behind them, and the `metric` that ranks it."""
        files.write(f"{self._prefix(step)}.json", json.dumps({"step": step, **score}))

    def marker(self, step: int) -> dict[str, Any]:
        """What `annotate` recorded; nothing if that cannot be read."""
        try:
            return files.read_json(f"{self._prefix(step)}.json")
        except (FileNotFoundError, ValueError):
            return {}

    def is_scored(self, step: int) -> bool:
        return "wer" in self.marker(step)

    def ranking(self) -> list[int]:
        """The evaluated checkpoints, best first by the newest one's metric. Only scores on its data compete."""
        scored = {step: marker for step in self.steps() if "wer" in (marker := self.marker(step))}
        newest = scored[max(scored)] if scored else {}
        rivals = [step for step, marker in scored.items() if marker["data"] == newest["data"]]
        metrics = newest.get("metric", "wer"), "loss"
        return sorted(rivals, key=lambda step: (*np.nan_to_num([scored[step][m] for m in metrics], nan=np.inf), -step))

    def prune(self, current: int, keep_last: int, keep_best: int) -> None:
        """Removes older checkpoints than `current`, and what a save that was cut off left behind."""
        keep = {*[step for step in self.steps() if step <= current][-keep_last:], *self.ranking()[:keep_best]}
        for step in {step for step, _, _ in self._files() if step < current} - keep:
            self._remove(step)

    def read(self, step: int, wanted: Callable[[str], bool] = lambda name: True) -> Arrays:
        """Returns the arrays of a step whose names are `wanted`, or raises `DamagedCheckpoint`."""
        prefix = self._prefix(step)
        try:
            return read_bundle(prefix, wanted)
        except DamagedBundle as error:
            raise DamagedCheckpoint(f"The checkpoint {prefix} is damaged: {error}") from error

    def first_sound(self, steps: list[int], read: Callable[[int], Arrays]) -> tuple[int, Arrays]:
        """The first of `steps` that can be read, with a warning for each before it."""
        for step in steps:
            try:
                return step, read(step)
            except DamagedCheckpoint as error:
                _log.warning("%s\nTrying the next one.", error)
        raise DamagedCheckpoint(f"No checkpoint in {self.folder} can be read. Restore one from a copy, or start anew.")

    def choose(self, which: str | int | None = None) -> tuple[str, list[int]]:
        """Reads a `--checkpoint`.

        Returns:
            It as text, with the default filled in; and the steps to average, or else to try in turn.

        Raises:
            UserError: If there is no such checkpoint.
        """
        newest, ranking = self.steps()[::-1], self.ranking()
        if not newest:
            raise UserError(f"{self.folder} holds no checkpoint yet. Train until one is saved.")
        which = ("best" if ranking else "last") if which is None else str(which)
        kind, _, count = which.partition(":")
        steps = ranking if kind.endswith("best") else newest
        if not steps:
            raise UserError(
                f"No checkpoint in {self.folder} was evaluated, so none is the best. Use --checkpoint=last."
            )
        if which in ("best", "last") or (which.isdecimal() and int(which) in newest):
            return which, [int(which)] if which.isdecimal() else steps
        if kind in ("average", "average-best") and count.isdecimal() and 1 <= int(count) <= len(steps):
            return which, sorted(steps[: int(count)])
        raise UserError(
            f"--checkpoint={which} names nothing in {self.folder}, which holds steps {', '.join(map(str, newest))}. "
            "Give best, last, one of those steps, average:N or average-best:N."
        )

    def weights(self, which: str | int | None = None) -> tuple[Arrays, str]:
        """The stored weights for inference that `--checkpoint` names, and a description of them."""
        which, steps = self.choose(which)
        if ":" in which:
            return self._mean(steps), f"the mean of steps {', '.join(map(str, steps))}"
        step, arrays = self.first_sound(steps, self._inference_arrays)
        label = f"step {step}" + ("" if which.isdecimal() else f" ({which})")
        return _inference_weights(arrays), label + ", averaged weights" * _has_average(arrays)

    def pin(self, which: str | int | None = None) -> dict[str, Any]:
        """Returns a `checkpoint` that names the same weights even if training goes on, and their `digest`."""
        which, steps = self.choose(which)
        if ":" not in which:
            step = self.first_sound(steps, self._inference_arrays)[0]
            which, steps = str(step), [step]
        indexes = b"".join(files.read_bytes(f"{self._prefix(step)}.index") for step in steps)  # They hold checksums.
        return {"checkpoint": which, "digest": hashlib.sha256(indexes).hexdigest()}

    def _inference_arrays(self, step: int) -> Arrays:
        return self.read(step, lambda name: name.startswith(("weights/", "average/")))

    def _mean(self, steps: list[int]) -> Arrays:
        sums: dict[str, Any] = collections.defaultdict(float)
        factors: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        for step in steps:
            weights = _inference_weights(self._inference_arrays(step))
            if step != steps[0] and weights.keys() != sums.keys() | factors.keys():
                raise UserError(f"Steps {steps[0]} and {step} in {self.folder} trained other parts. Average fewer.")
            for name, array in weights.items():
                if lora.is_adapter(name):
                    factors[name].append(array)
                else:
                    sums[name] += array.astype(np.float64)
        means = {name: (total / len(steps)).astype(weights[name].dtype) for name, total in sums.items()}
        return means | {name: lora.mean_factor(name, each) for name, each in factors.items()}

    def _prefix(self, step: int) -> str:
        return os.path.join(self.folder, f"step-{step}")

    def _files(self) -> list[tuple[int, str, str]]:
        try:
            names = files.list_dir(self.folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [(int(match[1]), match[2], name) for name in names if (match := _FILE.fullmatch(name))]

    def _paths(self, step: int) -> list[str]:
        return [os.path.join(self.folder, name) for number, _, name in self._files() if number == step]

    def _remove(self, step: int) -> None:
        for path in sorted(self._paths(step), key=lambda path: not path.endswith(".json")):
            files.remove(path)


def _has_average(arrays: Arrays) -> bool:
    return any(name.startswith("average/") for name in arrays)


def _inference_weights(arrays: Arrays) -> Arrays:
    """Each weight's moving average where there is one, else the weight."""
    names = [name.removeprefix("weights/") for name in arrays if name.startswith("weights/")]
    return {name: arrays.get(f"average/{name}", arrays[f"weights/{name}"]) for name in names}


_SMALL_BYTES = 32e6  # Such a write takes less time than an update.
_MEMORY_SHARE = 0.2  # Of the machine's, that a copy of the state may hold on to beside an update.


class CheckpointWriter:
    """Runs one write at a time. A write's error is raised by the next call of any method."""

    def __init__(self) -> None:
        self._pending: concurrent.futures.Future | None = None

    def start(self, write: Callable[[], None], size: int) -> None:
        """Calls `write`, which holds `size` bytes until it returns: on a thread, unless they are few or too many."""
        self.wait()
        if size < _SMALL_BYTES:
            write()
        elif size > _MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            _log.info("Training waits for this checkpoint: its %.1f GB might not fit beside an update.", size / 1e9)
            write()
        else:
            thread = concurrent.futures.ThreadPoolExecutor(1, "rnnt-checkpoint")
            self._pending = thread.submit(write)
            thread.shutdown(wait=False)

    def poll(self) -> None:
        """Raises the error of a write that has failed, without waiting for one that is under way."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once nothing is being written."""
        if self._pending:
            concurrent.futures.wait([self._pending])  # After Ctrl-C here, the write is still known.
            finished, self._pending = self._pending, None
            finished.result()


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
