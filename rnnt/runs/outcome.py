"""A run's `outcome.json`: its final scores, and the search with its own n-gram that inference then defaults to."""

import dataclasses
import json
from typing import NamedTuple

from rnnt.errors import UserError
from rnnt.system import files

OUTCOME_FILE = "outcome.json"
NGRAM_FILE = "ngram.arpa.gz"


class ErrorRates(NamedTuple):
    """As fractions."""

    cer: float
    wer: float

    def __str__(self) -> str:
        return f"CER {self.cer:.2%}, WER {self.wer:.2%}"


class Fusion(NamedTuple):
    """The settings of a beam search with the run's n-gram, named as in `SearchOptions`."""

    beam: int
    lm_weight: float
    token_bonus: float


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How well a finished run does.

    Attributes:
        step: Where training ended.
        checkpoint: The step of the best checkpoint, which all scores are of.
        greedy: On the evaluation set, by the config's search.
        training: By that search, on a sample of the training corpus without augmentation.
        examples: Some references of the evaluation set, each with its transcript by the default search.
        fusion: The best settings that were found for the n-gram, if one was built.
        fused: On the evaluation set, with those settings.
    """

    step: int
    checkpoint: int
    greedy: ErrorRates
    training: ErrorRates
    examples: list[tuple[str, str]]
    fusion: Fusion | None = None
    fused: ErrorRates | None = None

    @property
    def uses_ngram(self) -> bool:
        """Whether the n-gram lowers the sum of CER and WER, and so is the default."""
        return self.fused is not None and sum(self.fused) < sum(self.greedy)

    def write(self, path: str) -> None:
        record = {name: x._asdict() if hasattr(x, "_asdict") else x for name, x in vars(self).items()}
        files.write(path, json.dumps(record, indent=2, ensure_ascii=False) + "\n")

    @classmethod
    def read(cls, path: str) -> "Outcome | None":
        """Returns None if there is no such file. Raises a `UserError` if it is damaged."""
        if not files.exists(path):
            return None
        try:
            record = files.read_json(path)
            return cls(
                step=record["step"],
                checkpoint=record["checkpoint"],
                greedy=ErrorRates(**record["greedy"]),
                training=ErrorRates(**record["training"]),
                examples=[(reference, transcript) for reference, transcript in record["examples"]],
                fusion=record["fusion"] and Fusion(**record["fusion"]),
                fused=record["fused"] and ErrorRates(**record["fused"]),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged. Delete it, and run `rnnt train` on the folder to renew it.") from error
