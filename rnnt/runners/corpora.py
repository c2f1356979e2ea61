"""A run's training and evaluation corpora, and what is said about their text before training."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnt.data.corpus import Corpus
from rnnt.data.holding_out import hold_out
from rnnt.data.reports.audit import audit_training_data
from rnnt.errors import UserError
from rnnt.recipe import ModelRecipe, Recipe, named_sets
from rnnt.runs.folder import RunFolder
from rnnt.system import files

_log = logging.getLogger(__name__)

Load = Callable[..., Corpus]


def read_training_corpus(source: Any, columns: Sequence[str] | str, load: Load) -> Corpus:
    """Loads TRAIN_DATA, with `Recipe.extra_columns`. Raises a `UserError` if there is none, or it is faulty."""
    if not source:
        raise UserError("The config names no corpus. Pass --gin.TRAIN_DATA=PATH, or in Python train_data=.")
    return _load_as("TRAIN_DATA", load, source, columns=[columns] if isinstance(columns, str) else columns)


def read_corpora(
    recipe: Recipe, load: Load, resumed: RunFolder | None
) -> tuple[Corpus, dict[str, Corpus], Corpus | None]:
    """Loads a run's corpora.

    Args:
        recipe: Names them.
        load: `load_corpus`, with the command's flags.
        resumed: The run's folder, if it has begun. What it held out stays held out, even if the corpus has changed.

    Returns:
        The training corpus within the batch plan's limits, the evaluation sets, and what was held out, if anything.
    """
    corpus, notes = recipe.batch_plan.usable(read_training_corpus(recipe.train_data, recipe.extra_columns, load))
    for note in notes:
        _log.warning("%s", note)
    sets = {name: _load_as("EVAL_DATA", load, source) for name, source in named_sets(recipe.eval_data).items()}
    if sets or not recipe.held_out:
        return corpus, sets, None
    if resumed and files.exists(listing := resumed.file("held_out.jsonl")):
        held = _load_as("The held-out set", load, listing)
        ids = set(held.ids())
        return corpus.select(np.array([each not in ids for each in corpus.ids()])), {"eval": held}, None
    corpus, held, note = hold_out(corpus, recipe.held_out)
    _log.warning("%s", note)
    return corpus, {"eval": held}, held


def extend_vocabulary(recipe: ModelRecipe, corpus: Corpus) -> None:
    """Adds to the tokenizer each character of the corpus that it lacks."""
    characters: set[str] = set()
    for text in corpus.texts():
        characters.update(recipe.training_text(text))
    before = recipe.tokenizer.size
    recipe.tokenizer.extend(recipe.tokenizer.missing(sorted(characters)))
    added = recipe.tokenizer.pieces[before:]
    _log.info("The vocabulary is extended by %d characters: %s", len(added), " ".join(added[:50]) or "none is missing.")


def report_on_text(corpus: Corpus, sets: Mapping[str, Corpus], recipe: ModelRecipe, extendable: bool) -> None:
    """Logs how transcripts are rewritten, what the tokenizer cannot write, and what is not held out."""
    if recipe.sentence_style and (rewriting := recipe.style.describe(map(recipe.normalizer, corpus.texts()))):
        _log.info("%s", rewriting)
    extending = "To add them, start in a new --model_dir with --gin.FineTuning.extend_vocabulary=True."
    fix = f"{extending} Or change the text." if extendable else None
    for note in audit_training_data(corpus, sets, recipe.training_text, recipe.tokenizer, fix):
        _log.warning("%s", note)


def _load_as(macro: str, load: Load, source: Any, **options: Any) -> Corpus:
    try:
        return load(source, **options)
    except UserError as error:  # The faulty corpus may be one that the user left as the recipe has it.
        raise UserError(f"{macro}: {error}") from error
