"""Writes a corpus as TFRecord shards with an index, for storage on which many small files are slow.

A record is a `tf.train.Example` with `id`, `text`, `speaker`, `duration` and `audio`, the bytes of an audio file.
Each shard has a receipt: a blank one marks the folder as ours, and a full one lets a second run keep the shard.
The summary comes last of all.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import soundfile

from rnnt.data import tfrecord
from rnnt.data.audio import read as audio
from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.sources.audio_paths import visible_names
from rnnt.data.sources.shard_index import FORMAT_VERSION, INDEX, SHARD_EXTENSION, SUMMARY, is_shard_file
from rnnt.errors import UserError
from rnnt.metrics import json_line
from rnnt.system import files, parallel
from rnnt.system.outputs import check_folder

__all__ = ["write_shards"]

_log = logging.getLogger(__name__)

_RECEIPT = ".receipt"
_OUR_FILE = re.compile(
    rf"""(shard-\d+-of-\d+{re.escape(SHARD_EXTENSION)}({re.escape(_RECEIPT)})?
    | {re.escape(INDEX)} | {re.escape(SUMMARY)})
    (\.\w+\.partial)?""",
    re.VERBOSE,
)
_MAX_FLAC_RATE = 655_350
_HELD_BYTES = 1 << 22  # A larger clip goes through a temporary file.
_HASHED_FIELDS = ("id", "audio_filepath", "duration", "text", "offset", "channel", "speaker", "origin", "record")


class _Shard(NamedTuple):
    name: str
    corpus: Corpus
    sizes: list[int]


def write_shards(corpus: Corpus, folder: str, count: int, *, overwrite: bool = False) -> None:
    """Writes a corpus, with its audio and its extras, as shards that `load_corpus(folder)` reads.

    Shards that an earlier call made from the same input are not written again, so an interrupted call can be repeated.

    Args:
        corpus: The utterances, in the order that the shards will have.
        folder: A new or empty folder, or one that this function wrote to before.
        count: The number of shards, from 1 to the number of utterances.
        overwrite: Allows a folder that holds other files.

    Raises:
        UserError: If `count` is out of range, the folder holds other files, or a clip cannot be read.
    """
    check_destination(corpus, folder, count, overwrite)
    files.make_dirs(folder)
    files.remove(os.path.join(folder, SUMMARY))
    bounds = [len(corpus) * part // count for part in range(count + 1)]
    parts = [corpus[start:stop] for start, stop in itertools.pairwise(bounds)]
    names = [f"shard-{part:05d}-of-{count:05d}{SHARD_EXTENSION}" for part in range(count)]
    _remove_stale(folder, names)
    sizes = _ensure_shards([os.path.join(folder, name) for name in names], parts)
    shards = list(map(_Shard, names, parts, sizes))
    with files.replacing(os.path.join(folder, INDEX)) as index:
        for line in _index_lines(shards):
            index.write(line)
    summary = {
        "format_version": FORMAT_VERSION,
        "utterances": len(corpus),
        "shards": {shard.name: sum(shard.sizes) for shard in shards},
    }
    files.write(os.path.join(folder, SUMMARY), json.dumps(summary, indent=2) + "\n")


def check_destination(corpus: Corpus, folder: str, count: int, overwrite: bool = False) -> None:
    """Raises `UserError` if `write_shards` would refuse these arguments."""
    if not 1 <= count <= len(corpus):
        raise UserError(f"--shards is {count}. Give a number from 1 to that of the utterances, {len(corpus):,}.")
    names = visible_names(folder)
    has_receipt = any(is_shard_file(name) and _RECEIPT in name for name in names)
    check_folder(folder, is_ours=has_receipt, overwrite=overwrite)
    if not names:
        return
    sources = {os.path.dirname(utterance.audio_filepath) for utterance in corpus if utterance.record}
    if files.real_path(folder) in map(files.real_path, sources):
        raise UserError(f"{folder} holds the shards that are being read. Give another --output.")


def _remove_stale(folder: str, names: list[str]) -> None:
    """Removes the shards of a set of another size, and what a killed run left half-written."""
    wanted = {*names, *(name + _RECEIPT for name in names)}
    for name in visible_names(folder):
        if _OUR_FILE.fullmatch(name) and name not in wanted:
            files.remove(os.path.join(folder, name))


def _ensure_shards(paths: list[str], parts: list[Corpus]) -> list[list[int]]:
    """Writes several shards at a time. An error or Ctrl-C ends the unfinished ones at their next record."""
    writers = min(len(paths), parallel.THREADS)
    stop = threading.Event()
    results = parallel.thread_map(
        lambda job: _ensure_shard(*job, parallel.THREADS // writers, stop),
        zip(paths, parts, strict=True),
        writers,
        on_stop=stop.set,
    )
    with contextlib.closing(results):
        return list(parallel.progress(results, "Writing", "shards", len(paths)))


def _ensure_shard(path: str, corpus: Corpus, threads: int, stop: threading.Event) -> list[int]:
    """Writes a shard unless it is there already, and returns the size of each of its records."""
    inputs = _hash_inputs(corpus)
    sizes = _sizes_if_current(path, inputs)
    if sizes is not None:
        _log.info("Keeping %s, which is up to date.", path)
        return sizes
    files.write(path + _RECEIPT, "{}")
    sizes = []
    with files.replacing(path) as shard:
        contents = parallel.thread_map(_audio_file, corpus, threads, ahead=4 * threads)
        for content, utterance in zip(contents, corpus, strict=True):
            with content:
                if stop.is_set():
                    raise CancelledError
                sizes.append(tfrecord.write_example(shard, _features(utterance), "audio", content))
    files.write(path + _RECEIPT, json.dumps({"inputs": inputs, "sizes": sizes}))
    return sizes


def _hash_inputs(corpus: Corpus) -> str:
    stat = functools.lru_cache(maxsize=256)(files.stat)
    digest = hashlib.sha256(str(FORMAT_VERSION).encode())
    for utterance in corpus:
        # Receipts store this hash, so its form is fixed. Extras are in the index, which is always written anew.
        utterance = utterance._replace(origin="")
        fields = ", ".join(f"{name}={getattr(utterance, name)!a}" for name in _HASHED_FIELDS)
        version = utterance.row_audio.digest if utterance.row_audio else stat(utterance.audio_filepath)
        digest.update(f"(Utterance({fields}), {version})".encode())
    return digest.hexdigest()


def _sizes_if_current(path: str, inputs: str) -> list[int] | None:
    """The record sizes of a finished shard whose receipt has the hash `inputs`."""
    try:
        receipt = files.read_json(path + _RECEIPT)
        is_current = receipt["inputs"] == inputs and sum(receipt["sizes"]) == files.size(path)
        return receipt["sizes"] if is_current else None
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None


def _features(utterance: Utterance) -> dict[str, bytes | float]:
    return {
        "id": utterance.id.encode("utf-8", "backslashreplace"),
        "text": utterance.text.encode(),
        "speaker": (utterance.speaker or "").encode("utf-8", "backslashreplace"),
        "duration": utterance.duration,
    }


def _audio_file(utterance: Utterance) -> BinaryIO:
    """A file that decodes to exactly the utterance's samples: its own if it has one, so an MP3 stays small."""
    is_whole = utterance.offset is None and utterance.channel is None
    content = audio.stored_audio(utterance) if is_whole else None
    if isinstance(content, bytes):
        return io.BytesIO(content)
    copy = _temporary_file()
    if isinstance(content, str):
        with files.open_binary(content) as original:
            shutil.copyfileobj(original, copy)
    else:
        _encode_exactly(utterance, copy)
    return copy


def _encode_exactly(utterance: Utterance, file: BinaryIO) -> None:
    """FLAC where the samples are integers of 16 or 24 bits, and otherwise float WAV."""
    with audio.open_utterance(utterance) as (blocks, rate), _temporary_file() as floats:
        depths = [16, 24] if rate <= _MAX_FLAC_RATE else []
        for block in blocks:
            depths = [bits for bits in depths if _are_integers(block, bits)]
            floats.write(block.tobytes())
        floats.seek(0)
        subtype = f"PCM_{depths[0]}" if depths else "FLOAT"
        container = "FLAC" if depths else "WAV"
        with soundfile.SoundFile(file, "w", rate, 1, subtype, format=container) as sound:
            while data := floats.read(_HELD_BYTES):
                samples = np.frombuffer(data, np.float32)
                sound.write((samples * 2.0**31).astype(np.int32) if depths else samples)


def _are_integers(samples: np.ndarray, bits: int) -> bool:
    full_scale = 2 ** (bits - 1)
    levels = samples.astype(np.float64) * full_scale
    return np.array_equal(levels, levels.round().clip(-full_scale, full_scale - 1))


def _temporary_file() -> BinaryIO:
    return cast(BinaryIO, tempfile.SpooledTemporaryFile(_HELD_BYTES))


def _index_lines(shards: list[_Shard]) -> Iterator[bytes]:
    for shard in shards:
        offset = 0
        for utterance, size in zip(shard.corpus, shard.sizes, strict=True):
            entry = {"id": utterance.id, "shard": shard.name, "offset": offset, "size": size}
            entry |= {"duration": utterance.duration, "text": utterance.text}
            if utterance.speaker:
                entry["speaker"] = utterance.speaker
            if utterance.extras:
                entry["extras"] = dict(utterance.extras)
            yield json_line(entry).encode()
            offset += size
