"""Sets part of a training corpus aside, for a run that has no evaluation set."""

import collections
import hashlib

import numpy as np

from rnnt.data.corpus import Corpus
from rnnt.errors import UserError

_MOST_SECONDS = 1200.0  # Enough to tell checkpoints apart, and quick to decode.
_OVERSHOOT = 2.5  # A speaker is passed over who would bring the held-out audio to so many times what is wanted.


def hold_out(corpus: Corpus, share: float) -> tuple[Corpus, Corpus, str]:
    """Divides a corpus by speaker, or if that cannot be done, by utterance.

    The choice follows from the speakers' names or the utterances' ids, so it hardly changes when the corpus does.

    Args:
        corpus: At least two utterances.
        share: Of the audio to hold out, which is at most about 20 minutes.

    Returns:
        The utterances to train on, those that are held out, and a sentence that says what was done.

    Raises:
        UserError: If the corpus has one utterance.
    """
    if len(corpus) < 2:
        raise UserError("One utterance is too few to hold any out. Set EVAL_DATA, or --gin.Recipe.held_out=0.")
    wanted = min(share * corpus.durations.sum(), _MOST_SECONDS)
    speakers = [utterance.speaker for utterance in corpus]
    held = _choose(speakers, corpus.durations, wanted)
    if held.any():
        count = len({speaker for speaker, is_held in zip(speakers, held, strict=True) if is_held})
        what = f"the {held.sum():,} utterances of {count:,} speaker{'s' * (count > 1)}"
    else:
        held = _choose(list(corpus.ids()), corpus.durations, wanted)
        held[np.argmin(corpus.durations)] |= not held.any()
        what = f"{held.sum():,} utterances"
        what += ", whose voices are trained on since no speaker could be spared or none is named"
    minutes = corpus.durations[held].sum() / 60
    note = f"There is no EVAL_DATA, so {minutes:.1f} minutes of TRAIN_DATA are held out for evaluation: {what}."
    return corpus.select(~held), corpus.select(held), note


def _choose(groups: list, durations: np.ndarray, wanted: float) -> np.ndarray:
    """Marks the utterances of some of the groups, but never of all."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for group, duration in zip(groups, durations.tolist(), strict=True):
        if group:
            seconds[group] += duration
    chosen: set[str] = set()
    total = 0.0
    for group in sorted(seconds, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest()):
        if total < wanted and total + seconds[group] <= _OVERSHOOT * wanted and len(chosen) + 1 < len(seconds):
            chosen.add(group)
            total += seconds[group]
    return np.array([group in chosen for group in groups])
