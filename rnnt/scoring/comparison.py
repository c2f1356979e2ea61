"""Whether two models' word error rates on the same utterances differ by more than chance."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rnnt.scoring.error_rates import Scored, summarize
from rnnt.scoring.report import one_line

_RESAMPLES = 9999
_ENOUGH_BLOCKS = 10  # With fewer, a bootstrap's interval is much too narrow.


def compare(pairs: Sequence[tuple[Scored, Scored]], listed: int) -> dict[str, Any]:
    """Compares model B with model A by a paired bootstrap (Bisani and Ney 2004).

    One speaker's errors go together, so whole speakers are resampled if there are several. An utterance without a
    speaker is resampled by itself.

    Args:
        pairs: A's and B's result for each utterance, with the same reference. At least one.
        listed: The most utterances in each of `most_improved` and `most_worsened`.

    Returns:
        What `rnnt compare --json` prints, but for `files`. Rates are fractions, and a difference is B minus A.
    """
    errors = np.array([(a.word_errors, b.word_errors) for a, b in pairs])
    words = np.array([summarize([a])["words"] for a, _ in pairs])
    changes, total = errors[:, 1] - errors[:, 0], max(int(words.sum()), 1)
    unit, blocks = _blocks(pairs)
    differences = _resample(np.bincount(blocks, changes), np.bincount(blocks, words))
    on_the_rarer_side = min(int((differences <= 0).sum()), int((differences >= 0).sum()))
    return {
        "wer": (errors.sum(axis=0) / total).tolist(),
        "difference": int(changes.sum()) / total,
        "interval": np.quantile(differences, [0.025, 0.975]).tolist(),
        "p_value": min(2 * (on_the_rarer_side + 1) / (_RESAMPLES + 1), 1.0),
        "resampled": unit,
        "blocks": int(blocks.max()) + 1,
        "errors": errors.sum(axis=0).tolist(),
        "utterances": len(pairs),
        "words": int(words.sum()),
        "improved": int((changes < 0).sum()),
        "worsened": int((changes > 0).sum()),
        "most_improved": _largest(pairs, -changes, listed),
        "most_worsened": _largest(pairs, changes, listed),
    }


def describe_comparison(comparison: Mapping[str, Any]) -> Iterator[str]:
    """Yields lines for a terminal, on what `compare` gave and the two `files`."""
    for name, wer, errors, path in zip("AB", *(comparison[key] for key in ("wer", "errors", "files")), strict=True):
        yield f"{name}: WER {wer:.2%} ({errors:,} errors in {comparison['words']:,} words)  {path}"
    difference, low, high = (100 * rate for rate in (comparison["difference"], *comparison["interval"]))
    yield (
        f"B minus A: {difference:+.2f} points, 95% interval {low:+.2f} to {high:+.2f}, "
        f"p = {comparison['p_value']:.2g} ({comparison['blocks']:,} {comparison['resampled']} resampled)"
    )
    if comparison["blocks"] < _ENOUGH_BLOCKS:
        yield f"With so few {comparison['resampled']}, the interval is too narrow and p too small to rely on."
    else:
        yield "B is better." if high < 0 else "B is worse." if low > 0 else "The difference may be chance."
    yield "Of {utterances:,} utterances, {improved:,} improved and {worsened:,} worsened.".format_map(comparison)
    for title, rows in (("improved", comparison["most_improved"]), ("worsened", comparison["most_worsened"])):
        if rows:
            yield f"Most {title}:"
        for row in rows:
            yield "  {}: errors {:,} -> {:,}".format(one_line(row["id"]), *row["errors"])
            for label, text in zip(("reference:", "A:", "B:"), (row["reference"], *row["hypotheses"]), strict=True):
                yield f"    {label:11}{one_line(text)}"


def _blocks(pairs: Sequence[tuple[Scored, Scored]]) -> tuple[str, np.ndarray]:
    """What is resampled, and [N] the number of the block that each utterance is in."""
    speakers = [a.speaker or b.speaker for a, b in pairs]
    if len(set(speakers) - {None}) < 2:
        return "utterances", np.arange(len(pairs))
    numbers: dict[str | int, int] = {}
    return "speakers", np.array([numbers.setdefault(name or row, len(numbers)) for row, name in enumerate(speakers)])


def _resample(changes: np.ndarray, words: np.ndarray) -> np.ndarray:
    """The differences in WER of sets of N blocks drawn with replacement, from [N] changes in errors and [N] words.

    Blocks with the same two numbers are drawn as one kind, so neither their order nor a large N matters.
    """
    kinds, counts = np.unique(np.stack([changes, words], axis=1), axis=0, return_counts=True)
    rng, shares = np.random.default_rng(0), counts / len(words)
    sums = np.array([rng.multinomial(len(words), shares) @ kinds for _ in range(_RESAMPLES)])
    return sums[:, 0] / np.maximum(sums[:, 1], 1)


def _largest(pairs: Sequence[tuple[Scored, Scored]], gains: np.ndarray, count: int) -> list[dict[str, Any]]:
    rows = heapq.nlargest(count, np.flatnonzero(gains > 0).tolist(), key=gains.__getitem__)
    return [
        {
            "id": a.id,
            "speaker": a.speaker or b.speaker,
            "reference": a.reference,
            "hypotheses": [a.hypothesis, b.hypothesis],
            "errors": [a.word_errors, b.word_errors],
        }
        for a, b in map(pairs.__getitem__, rows)
    ]
