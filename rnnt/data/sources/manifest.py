"""JSON manifests: ours, NeMo's, and the `metadata.jsonl` of a Hugging Face audio folder."""

from rnnt.data.problems import Problem
from rnnt.data.sources.json_rows import json_rows
from rnnt.data.sources.rows import Rows, row_from_fields


def read_manifest(path: str, require_text: bool) -> Rows:
    for entry in json_rows(path):
        if isinstance(entry, Problem):
            yield entry
        else:
            origin, values = entry
            yield row_from_fields(origin, tuple(values), list(values.values()), values, require_text)
