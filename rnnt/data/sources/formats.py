"""Recognises a corpus's format from what a file or a folder holds."""

import os

from rnnt.data import lines
from rnnt.data.sources import kaldi, lhotse, librispeech, listing, ljspeech, mls, pairs, parquet, shard_index, table
from rnnt.data.sources.json_rows import is_json
from rnnt.data.sources.locate import absolute
from rnnt.data.sources.manifest import read_manifest
from rnnt.data.sources.rows import Rows
from rnnt.data.sources.splits import split_kind
from rnnt.errors import UserError
from rnnt.system import files

_MANIFEST_EXTENSIONS = (".jsonl", ".json", ".tsv", ".csv")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json")  # Of a Hugging Face dataset.
_PARQUET = ".parquet"


def read_rows(path: str, require_text: bool = True) -> Rows:
    """The rows of a corpus, and a problem for each that cannot be read. Raises `UserError` if none can."""
    return (_read_folder if files.is_dir(path) else _read_file)(path, require_text)


def _read_file(path: str, require_text: bool) -> Rows:
    files.stat(path)  # A pipe could not be read a second time.
    folder, name = os.path.split(absolute(path))
    if listing.is_audio(name):
        return pairs.read_clip(absolute(path))
    if name.lower().endswith(listing.TEXTGRID):
        return pairs.read_annotated(absolute(path))
    if name == shard_index.SUMMARY or (name == shard_index.INDEX and _has_shards(folder)):
        return shard_index.read_shard_index(folder)
    if shard_index.SHARD_EXTENSION in name:
        raise UserError(f"{path} is a single shard. Give the folder that `rnnt prepare --shards` wrote.")
    if kaldi.is_kaldi_file(path):
        return kaldi.read_kaldi(os.path.dirname(path), require_text)
    if librispeech.is_chapter_transcript(name):
        return librispeech.read_chapter(folder, listing.visible_names(folder))
    return _read_by_content(path, require_text)


def _read_by_content(path: str, require_text: bool) -> Rows:
    if parquet.is_parquet(path):
        return parquet.read_parquet([path], require_text)
    if not lines.first_character(path):
        return iter(())
    if is_json(path):
        kind = lhotse.lhotse_kind(path)
        return lhotse.read_lhotse(path, kind) if kind else read_manifest(path, require_text)
    if layout := table.find_layout(path, require_text):
        return table.read_table(path, layout, require_text)
    if mls.is_mls(path):
        return mls.read_mls(path)
    if ljspeech.is_ljspeech(path):
        return ljspeech.read_ljspeech(path)
    if path.removesuffix(".gz").endswith((".json", ".jsonl")):
        return read_manifest(path, require_text)  # Its first line is bad, which the reader will say.
    number, line = next(lines.stripped_lines(path))
    raise UserError(
        f"{lines.origin(path, number)}: {line!r:.80} does not begin any known format. "
        'Give JSON Lines with "audio_filepath" and "text", or a table whose header has "path" and "text".'
    )


def _read_folder(folder: str, require_text: bool) -> Rows:
    if _has_shards(folder):
        return shard_index.read_shard_index(absolute(folder))
    if lines.find_file(folder, "wav.scp"):
        return kaldi.read_kaldi(folder, require_text)
    if (path := lines.find_file(folder, "transcripts.txt")) and mls.is_mls_folder(folder, path):
        return mls.read_mls(path)
    manifests = _manifests(folder)
    if len(manifests) > 1:  # Most likely training and test sets, which must not be merged.
        names = ", ".join(map(os.path.basename, manifests))
        raise UserError(f"{folder} holds several manifests ({names:.300}). Give the path of the one to read.")
    return _read_file(manifests[0], require_text) if manifests else _read_tree(absolute(folder), require_text)


def _has_shards(folder: str) -> bool:
    return any(map(shard_index.is_shard_file, listing.visible_names(folder)))


def _manifests(folder: str) -> list[str]:
    """The files in a folder that list its corpus. There are none where transcripts lie beside the clips."""
    if metadata := [path for name in _METADATA if (path := lines.find_file(folder, name))]:
        return metadata
    names = listing.visible_names(folder)
    if _has_sidecars(names):
        return []
    if "state.json" in names and any(name.endswith(".arrow") for name in names):
        raise UserError(f"{folder} is a dataset in Arrow files. Save it with to_parquet, or pass its rows in Python.")
    names = [name for name in names if name not in _DESCRIPTIONS]
    paths = [os.path.join(folder, name) for name in names if name.removesuffix(".gz").endswith(_MANIFEST_EXTENSIONS)]
    if not paths:
        return []
    return lhotse.lhotse_files(folder, "cuts") or lhotse.lhotse_files(folder, "supervisions") or paths


def _read_tree(root: str, require_text: bool) -> Rows:
    tree = list(listing.walk(root))
    _refuse_splits(root, [folder for folder, names in tree if any(map(_is_data, names))])
    tables = [os.path.join(folder, name) for folder, names in tree for name in names if name.endswith(_PARQUET)]
    if tables and not any(_has_sidecars(names) for _, names in tree):
        yield from parquet.read_parquet_folder(root, tables, require_text)
        return
    for folder, names in tree:
        listed = {"wav.scp", "transcripts.txt", *_METADATA, shard_index.SUMMARY}.intersection(names)
        if listed and folder != root:
            raise UserError(f"{root} holds corpora in folders of their own. Give one of them, such as {folder}.")
        chapter = any(map(librispeech.is_chapter_transcript, names))
        yield from (librispeech.read_chapter if chapter else pairs.read_pairs)(folder, names)


def _is_data(name: str) -> bool:
    return listing.is_audio(name) or name.endswith(_PARQUET)


def _has_sidecars(names: list[str]) -> bool:
    clips = listing.audio_by_stem(names)
    return any(listing.is_transcript(name) and os.path.splitext(name)[0] in clips for name in names)


def _refuse_splits(root: str, folders: list[str]) -> None:
    """Refuses a root if `folders`, which hold its data, lie in folders named as different splits."""
    splits = {}
    for folder in folders:
        parts = folder.removeprefix(root).strip("/").split("/")
        if depth := next((i for i, part in enumerate(parts, 1) if split_kind(part)), None):
            splits["/".join(parts[:depth])] = split_kind(parts[depth - 1])
    if len(set(splits.values())) > 1:
        example = os.path.join(root, min(splits, key=lambda name: splits[name] != "train"))
        raise UserError(
            f"{root} holds several splits ({', '.join(splits):.300}), which must not be merged. "
            f"Give one or more of them, such as {example}."
        )
