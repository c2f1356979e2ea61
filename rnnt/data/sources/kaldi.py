"""A Kaldi data folder: wav.scp and text, with optional segments, utt2spk, utt2dur and reco2file_and_channel."""

import os
from collections.abc import Generator

from rnnt.data import lines
from rnnt.data.problems import BadRow, Problem
from rnnt.data.sources import rows
from rnnt.data.sources.rows import Row, Rows
from rnnt.data.sources.wav_scp import parse_entry
from rnnt.errors import UserError

_Table = dict[str, tuple[str, str]]  # The origin and the value of each key.
_FILES = ("wav.scp", "text", "segments", "utt2spk", "utt2dur", "reco2dur", "reco2file_and_channel")
_SIDES = {"A": 0, "B": 1, "1": 0, "2": 1}


def is_kaldi_file(path: str) -> bool:
    folder, name = os.path.split(path)
    return name.removesuffix(".gz") in _FILES and lines.find_file(folder, "wav.scp") is not None


def read_kaldi(folder: str, require_text: bool) -> Rows:
    """Joins the files by id, in the order of `text`."""
    if lines.find_file(folder, "text") is None and require_text:
        raise UserError(f"{folder} has a wav.scp but no file named text. Add it, with a line `ID TEXT` for each clip.")
    tables: dict[str, _Table] = {}
    for name in _FILES:
        if path := lines.find_file(folder, name):
            tables[name] = yield from _read_table(path)
    clips = tables.get("segments", tables["wav.scp"])
    if not require_text:
        tables["text"] = {key: (origin, "") for key, (origin, _) in clips.items()} | tables.get("text", {})
    for key, (origin, text) in tables["text"].items():
        try:
            yield _row(tables, Row(origin, "", text, key))
        except BadRow as bad:
            yield bad.at(bad.problem.origin or origin)
    for key, (origin, _) in clips.items():
        if key not in tables["text"]:
            yield Problem(origin, "missing text", f"{key} has no line in {os.path.join(folder, 'text')}.")


def _read_table(path: str) -> Generator[Problem, None, _Table]:
    table: _Table = {}
    for origin, key, value in lines.keyed_lines(path):
        if key in table:
            yield Problem(origin, "duplicate", f"the id {key!r} is already listed at {table[key][0]}.")
        else:
            table[key] = origin, value
    return table


def _row(tables: dict[str, _Table], row: Row) -> Row:
    """Completes a row that has its id and text."""

    def optional(name: str, key: str) -> str | None:
        return tables.get(name, {}).get(key, ("", None))[1]

    key = recording_id = str(row.id)
    if "segments" in tables:
        recording_id, row = _segment(row, *_required(tables, "segments", key))
    else:
        row = row._replace(duration=rows.seconds(optional("utt2dur", key) or optional("reco2dur", key), "duration"))
    origin, entry = _required(tables, "wav.scp", recording_id)
    try:
        path, channel = parse_entry(entry)
    except BadRow as bad:
        raise BadRow(bad.problem.kind, bad.problem.message, origin) from bad
    if channel is None and (side := optional("reco2file_and_channel", recording_id)):
        row = row._replace(channel_if_several=True)
        channel = _side(side.split()[-1])
    return row._replace(audio=path, channel=channel, speaker=optional("utt2spk", key) or None)


def _required(tables: dict[str, _Table], name: str, key: str) -> tuple[str, str]:
    origin, value = tables[name].get(key, ("", ""))
    if not value:
        raise BadRow("missing audio", f"{key} has no entry in {name}.")
    return origin, value


def _segment(row: Row, origin: str, entry: str) -> tuple[str, Row]:
    """The id of a segment's recording, and the row with its times."""
    try:
        if len(entry.split()) != 3:
            raise BadRow("malformed row", "a segment must be `UTTERANCE RECORDING START END`.")
        recording_id, start, end = entry.split()
        offset = rows.seconds(start, "start") or 0.0
        to_the_end = rows.is_number(end) and float(end.replace(",", ".")) == -1
        duration = None if to_the_end else rows.length(offset, rows.seconds(end, "end") or 0.0)
    except BadRow as bad:
        raise BadRow(bad.problem.kind, bad.problem.message, origin) from bad
    return recording_id, row._replace(origin=origin, offset=offset, duration=duration)


def _side(side: str) -> int:
    if side.upper() not in _SIDES:
        raise rows.malformed("channel in reco2file_and_channel", side, "A, B, 1 or 2")
    return _SIDES[side.upper()]
