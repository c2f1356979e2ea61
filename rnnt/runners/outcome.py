"""What a fine-tuning run has gained over its source."""

from collections.abc import Sequence

from rnnt.metrics import read_metrics
from rnnt.recipe import Recipe
from rnnt.runs.folder import RunFolder


def describe_outcome(folder: RunFolder, recipe: Recipe, sets: Sequence[str]) -> str:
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
