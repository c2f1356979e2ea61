"""A run's curves and an utterance's alignment as matplotlib figures. It needs the `plots` extra."""

import os
from typing import TYPE_CHECKING

from rnnt.errors import UserError
from rnnt.metrics import read_metrics

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("rnnt.plots needs matplotlib. Install it, or rnnt's `plots` extra.") from error

if TYPE_CHECKING:
    from rnnt.runners import Lattice

__all__ = ["alignment", "curves"]

_PANELS = (
    ("train", "loss", "Training loss", "log"),
    ("eval", "loss", "Evaluation loss", "log"),
    ("eval", "wer", "Word error rate (%)", "linear"),
    ("train", "learning_rate", "Learning rate", "linear"),
)
_LINE_STYLES = ("-", "--", ":", "-.")


def curves(*model_dirs: str | os.PathLike[str]) -> Figure:
    """Plots training loss, evaluation loss, WER and learning rate over the updates.

    Args:
        *model_dirs: Run folders. Each gets a colour, and each of its evaluation sets a line style.

    Returns:
        A figure of four panels. A notebook shows it; `savefig` writes it to a file.

    Raises:
        UserError: If a folder has no rows in `metrics.jsonl`.
    """
    runs = {os.fspath(folder): read_metrics(folder) for folder in model_dirs}
    for folder, rows in runs.items():
        if not rows:
            raise UserError(
                f"{folder} has no metrics.jsonl with rows in it. Give the folder of a run that has trained."
            )
    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True).flat
    for axes, (split, field, title, scale) in zip(panels, _PANELS, strict=True):
        for number, (folder, rows) in enumerate(runs.items()):
            rows = [row for row in rows if row["split"] == split and row[field] is not None]
            set_names = dict.fromkeys(row.get("set") for row in rows)
            for place, name in enumerate(set_names):
                steps = [row["step"] for row in rows if row.get("set") == name]
                values = [row[field] for row in rows if row.get("set") == name]
                axes.plot(
                    steps,
                    [100 * value for value in values] if field == "wer" else values,
                    color=f"C{number}",
                    linestyle=_LINE_STYLES[place % len(_LINE_STYLES)],
                    marker="." if split == "eval" or len(steps) == 1 else "",
                    label=folder if name in (None, "eval") else f"{folder}, {name}",
                )
            if any(row[field] <= 0 for row in rows):  # A delay penalty can take the loss below zero.
                scale = "linear"
        axes.set(title=title, yscale=scale, xlabel="Update" if axes.get_subplotspec().is_last_row() else "")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(fontsize="small")
    return figure


def alignment(lattice: "Lattice") -> Figure:
    """Plots an utterance's features above the posterior probability of each cell of its transducer lattice.

    Args:
        lattice: From `Runner.lattice`.

    Returns:
        A figure of two panels that share the time axis. The lower has a row for each token of the transcript.
    """
    frames, positions = lattice.occupancy.shape
    height = min(max(0.22 * positions, 1.5), 12)
    figure = Figure(figsize=(9, 1.9 + height), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[1.2, height])
    seconds = len(lattice.samples) / lattice.sample_rate
    above.imshow(lattice.features.T, "magma", origin="lower", aspect="auto", extent=(0, seconds, 0, 1))
    above.set(title=lattice.utterance.id, ylabel="Log-mel", yticks=[])
    extent = 0, frames * lattice.frame_seconds, -0.5, positions - 0.5
    image = below.imshow(
        lattice.occupancy.T, "Blues", origin="lower", aspect="auto", extent=extent, vmin=0, vmax=1, interpolation="none"
    )
    below.set(xlabel="Seconds", ylabel="Last token emitted", xlim=(0, seconds))
    below.set_yticks(range(positions), ["", *lattice.tokens], parse_math=False)
    figure.colorbar(image, ax=below, label="Probability", pad=0.01)
    return figure
