"""An export's folder: the functions, the tokenizer, `tokens.txt`, and `export.json`, which is written last."""

import dataclasses
import json
import os
import shutil
from typing import Any

from rnnt.config.registry import build, registered_names
from rnnt.data.tokenizers import Tokenizer
from rnnt.errors import UserError
from rnnt.system import files
from rnnt.system.outputs import Outputs, check_folder

FORMAT_VERSION = 1
_SETTINGS = "export.json"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The content of `export.json`, apart from its `format_version`. docs/deploy.md describes each field."""

    format: str
    quantized: bool
    source: dict[str, str]
    tokenizer: str
    sample_rate: int
    frame_seconds: float
    segment_seconds: float
    chunk_ms: float | None
    max_symbols: int
    durations: list[int]
    predictor_state_size: int
    stream: dict[str, int] | None
    files: list[str] = dataclasses.field(default_factory=list)
    zero_duration_blank: bool = False
    normalizer: dict[str, Any] | None = None


class ExportFolder:
    """The folder of an export. It need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.resolve(path)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def exists(self) -> bool:
        return not self.path.startswith("hf://") and files.exists(self.file(_SETTINGS))

    def settings(self) -> Settings:
        """Reads `export.json`. Raises a `UserError` if it is damaged, or of a newer format version."""
        path = self.file(_SETTINGS)
        try:
            record = files.read_json(path)
            version = record["format_version"]
            if version <= FORMAT_VERSION:
                record = {"zero_duration_blank": False, "normalizer": None} | record
                return Settings(**{field.name: record[field.name] for field in dataclasses.fields(Settings)})
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged. Copy it again, or export the run anew.") from error
        raise UserError(
            f"{self.path} has format version {version}, and this rnnt reads up to {FORMAT_VERSION}. Upgrade rnnt."
        )

    def load_tokenizer(self, name: str) -> Tokenizer:
        """Returns the stored tokenizer, given the name that its class is registered under."""
        if name not in registered_names():
            raise UserError(f"{self.path} needs the tokenizer {name}. Import the module that registers it first.")
        tokenizer: Tokenizer = build(name)
        tokenizer.load(self.file("tokenizer"))
        return tokenizer

    def check_replaceable(self, overwrite: bool = False) -> None:
        """Refuses a place that holds anything but an earlier export, unless `overwrite` allows it."""
        if self.path.startswith("hf://"):
            raise UserError(f"rnnt only reads from the Hugging Face Hub. Choose a folder as --output, not {self.path}.")
        if self.exists():
            self.settings()
        if files.exists(self.file("run.json")):
            raise UserError(f"{self.path} is a run, which an export would hide. Choose another --output.")
        check_folder(self.path, is_ours=self.exists(), overwrite=overwrite)

    def publish(self, staged: str, settings: Settings, overwrite: bool = False) -> None:
        """Copies in the files of the local folder `staged`, and removes those of an earlier export."""
        earlier = self.settings().files if self.exists() else []
        paths = []
        for parent, _, file_names in os.walk(staged):
            paths += [os.path.join(parent, name) for name in file_names]
        names = sorted(os.path.relpath(path, staged).replace(os.sep, "/") for path in paths)
        for name in names:
            if name not in earlier:
                Outputs("export", overwrite).check(self.file(name))
        for name in [_SETTINGS, *earlier]:
            if not os.path.isabs(name) and ".." not in name.split("/"):
                files.remove(self.file(name))
        for name in names:
            files.make_dirs(os.path.dirname(self.file(name)))
            with open(os.path.join(staged, name), "rb") as source, files.replacing(self.file(name)) as target:
                shutil.copyfileobj(source, target)
        record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(settings), "files": names}
        files.write(self.file(_SETTINGS), json.dumps(record, indent=2) + "\n")
