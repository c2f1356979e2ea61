"""The hook that reports skipped updates, and ends a run in which they do not stop."""

import logging
import math
from typing import TYPE_CHECKING

from rnnt.errors import Diverged
from rnnt.runners.checkpointing import Checkpointing
from rnnt.runners.hooks import Hook
from rnnt.runners.stepper import Stepper
from rnnt.runners.train_runner import Update

if TYPE_CHECKING:
    from rnnt.runners.runner import Runner

_log = logging.getLogger(__name__)

_LISTED = 20


class DivergenceCheck(Hook):
    """Names the utterances of an update that was not finite, and raises `Diverged` after `max_skips` in a row.

    An overflow that a lower loss scale may still cure is no fault, and is passed over.
    """

    def __init__(self, stepper: Stepper, checkpointing: Checkpointing, max_skips: int) -> None:
        self._stepper, self._checkpointing, self._max_skips = stepper, checkpointing, max_skips
        self._skips = 0

    def on_update(self, runner: "Runner", update: Update) -> None:
        self._skips = 0 if update.applied else self._skips + 1
        scale = runner.trainer.loss_scale
        if update.applied or (scale and math.isfinite(update.loss) and update.loss_scale > scale.minimum):
            return
        corpus, indices = self._stepper.data.corpus, self._stepper.draws.indices
        listing = ", ".join(f"{corpus[index].id} ({corpus[index].origin})" for index in indices[:_LISTED])
        listing += f" and {len(indices) - _LISTED} more" * (len(indices) > _LISTED)
        if self._skips < self._max_skips:
            _log.warning("Skipped update %d, which was not finite. It held %s.", runner.step, listing)
            return
        saved = self._checkpointing.saved_step
        kept = "Nothing was saved yet." if saved is None else f"The checkpoint of step {saved} stays."
        raise Diverged(
            f"{self._skips} updates in a row were not finite, up to step {runner.step}. The last held "
            f"{listing}. {kept} Check the corpus with `rnnt prepare`, or go on with --gin.PRECISION=float32, "
            "or with a lower LEARNING_RATE and --allow_changes."
        )
