"""Models on the Hugging Face Hub, by way of its cache. Only JSON and safetensors files are ever fetched."""

import contextlib
import dataclasses
import errno
import logging
import os
from collections.abc import Callable, Iterator

import huggingface_hub
from huggingface_hub import constants, errors

from rnnt.errors import Failure, UserError

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HubModel:
    """A model's address.

    Attributes:
        repository: OWNER/NAME.
        revision: A branch, a tag or a commit; None for the main branch.
    """

    repository: str
    revision: str | None = None

    @classmethod
    def parse(cls, name: str) -> "HubModel":
        """Reads `hf://OWNER/NAME[@REVISION]`, or raises a `UserError`."""
        repository, at, revision = name.removeprefix("hf://").partition("@")
        repository = repository.rstrip("/")
        if repository.count("/") != 1 or not all(repository.split("/")) or (at and not revision):
            raise UserError(f"{name} is no model's name. Write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION.")
        return cls(repository, revision or None)

    def __str__(self) -> str:
        return f"hf://{self.repository}" + (f"@{self.revision}" if self.revision else "")

    def fetch(self, pattern: str, is_complete: Callable[[str], bool]) -> str:
        """Finds files in the cache, and asks the Hub only if they are not there.

        Args:
            pattern: Of their names.
            is_complete: Says whether a cached folder has them all. Other programs may have cached only some.

        Returns:
            Their folder, whose name is the commit.

        Raises:
            UserError: If the model or revision does not exist, or is gated.
            Failure: If the Hub cannot be reached, or the disk is full.
        """
        with self._explained():
            with contextlib.suppress(errors.LocalEntryNotFoundError):
                if is_complete(folder := self._snapshot(pattern, offline=True)):
                    return folder
            _log.info("Downloading %s of %s to %s.", pattern, self, constants.HF_HUB_CACHE)
            return self._snapshot(pattern, offline=False)

    def licence(self) -> str | None:
        """Asks the Hub for the licence on the model's card. Raises as `fetch` does."""
        with self._explained():
            card = huggingface_hub.model_info(self.repository, revision=self.revision).card_data
        return None if card is None else card.get("license_name") or card.get("license")

    def _snapshot(self, pattern: str, offline: bool) -> str:
        return huggingface_hub.snapshot_download(
            self.repository, revision=self.revision, allow_patterns=[pattern], local_files_only=offline
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise UserError(
                f"{self} is gated. Accept its terms at {constants.ENDPOINT}/{self.repository}, "
                "and sign in with `hf auth login` or HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UserError(
                f"{self.repository} has no revision {self.revision}. Give a branch, tag or commit."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UserError(
                f"There is no model {self.repository} on the Hugging Face Hub. Check the name; "
                "for a private model, sign in with `hf auth login` or HF_TOKEN."
            ) from error
        except Exception as error:  # The library passes on those of its transports, which differ between releases.
            cause = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in cause:
                raise Failure(
                    f"The disk is full, so {self} could not be stored in {constants.HF_HUB_CACHE}. "
                    "Free some space, or set HF_HOME to a folder on another disk."
                ) from error
            if isinstance(error, OSError) and error.filename:
                raise Failure(
                    f"Could not cache {self}: {error}. Set HF_HOME to a folder that you can write."
                ) from error
            raise Failure(
                f"Could not download {self} from {constants.ENDPOINT}: {cause}\n"
                "Check the network and run the command again, or give a folder that holds the model."
            ) from error
