"""What `rnnt train` prints at the end: the scores of a run from scratch with advice, or the gain of fine-tuning."""

from collections.abc import Sequence

from rnnt.metrics import Row, read_metrics
from rnnt.recipe import Recipe
from rnnt.runners.evaluation.conclusion import USELESS_CER
from rnnt.runs.folder import RunFolder
from rnnt.runs.outcome import Outcome

_FEW_UPDATES = 400  # The alignment is usually found within 300.
_OVERFITTING = 0.5  # The training CER, as a fraction of the held-out one.


def describe_outcome(outcome: Outcome, metrics: Sequence[Row]) -> str:
    """Returns some transcripts, the error rates with and without the n-gram, and what would help most."""
    lines = [f"  reference:  {reference}\n  transcript: {transcript}\n" for reference, transcript in outcome.examples]
    lines.append(f"Held-out errors of the best checkpoint, step {outcome.checkpoint}:")
    if outcome.fusion is None:
        lines.append(f"  {outcome.greedy}")
    else:
        beam, weight, bonus = outcome.fusion
        fused = f"{outcome.fused} with a beam of {beam} and the n-gram (weight {weight:g}, token bonus {bonus:g})"
        if outcome.uses_ngram:
            lines += [f"  {fused}, the default", f"  {outcome.greedy} by greedy search, with --beam=1"]
        else:
            lines += [f"  {outcome.greedy} by greedy search, the default", f"  {fused}, which is no better"]
    return "\n".join([*lines, _advice(outcome, metrics)])


def _advice(outcome: Outcome, metrics: Sequence[Row]) -> str:
    held_out, training = outcome.greedy.cer, outcome.training.cer
    if held_out > USELESS_CER:
        return f"The model has learnt nothing of use. {_cause_of_failure(outcome, metrics)}"
    comparison = f"greedy CER is {training:.1%} on speech that was trained on, and {held_out:.1%} on held-out speech"
    if training <= _OVERFITTING * held_out:
        return f"More data would help most, above all from more speakers: {comparison}."
    return f"More time would help most: {comparison}. Train into a new --model_dir with more TRAIN_MINUTES."


def _cause_of_failure(outcome: Outcome, metrics: Sequence[Row]) -> str:
    rows = [row for row in metrics if row["split"] == "train"]
    last = rows[-1] if rows else {}
    if outcome.training.cer < USELESS_CER / 2:
        return (
            f"It has a CER of {outcome.training.cer:.0%} on its training speech, so it has memorised that. Either the "
            "corpus is too small, so add data or fine-tune a pretrained model; or the held-out speech or text is of "
            "another kind."
        )
    if last.get("skipped", 0) > outcome.step / 10:
        return f"{last['skipped']} updates were not finite and were skipped. Lower LEARNING_RATE."
    if (last.get("ctc_unalignable") or 0) > 0.2:
        return (
            f"{last['ctc_unalignable']:.0%} of the clips have more tokens than frames. Check that each transcript "
            "covers its clip and no more; if it does, set VOCAB_SIZE for longer tokens."
        )
    if outcome.step < _FEW_UPDATES:
        return f"{outcome.step} updates are too few to find the alignment. Raise TRAIN_MINUTES or TRAIN_STEPS."
    return (
        "It does not fit even its training speech. Most likely the transcripts do not match their audio: listen to a "
        "few clips. If they do match, train for longer or cut the clips shorter."
    )


def describe_fine_tuning(folder: RunFolder, recipe: Recipe, sets: Sequence[str]) -> str:
    """Returns a line for each evaluation set, with the WER before the first update and at the best checkpoint."""
    ranking = folder.checkpoints.ranking()
    if not ranking:
        return f"No checkpoint of {folder.path} has been evaluated."
    rows = {(row["step"], row["set"]): row for row in read_metrics(folder.path) if row["split"] == "eval"}
    lines = []
    for name in sets:
        before, best = (rows.get((step, name)) for step in (0, ranking[0]))
        scores = [f"{before['wer']:.2%} before fine-tuning"] if before else []
        scores += [f"{best['wer']:.2%} at step {ranking[0]}, the best"] if best else []
        lines.append(f"{name}: WER {', '.join(scores) or 'not measured'}")
    if ranking[0] == 0:
        lines.append(f"No checkpoint has a lower {recipe.best_metric} than step 0, so that is the one that is used.")
    return "\n".join(lines)
