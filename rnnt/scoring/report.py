"""What lies behind a word error rate: its uncertainty, the kinds of error, and whose speech they fall on."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rnnt.scoring.error_rates import Scored, WordPair, summarize
from rnnt.scoring.normalization import DESCRIPTIONS

_RESAMPLES = 2000
_CONFUSIONS = 20
_PRINTED = 5


def make_report(results: Sequence[Scored], real_time_factor: float, normalization: str = "model") -> dict[str, Any]:
    """The scores of `summarize` and the details, ready for JSON. Rates are fractions."""
    scores = summarize(results)
    mistakes = Counter(pair for result in results for pair in result.alignment if pair.reference != pair.hypothesis)
    oracle = {"oracle_wer": sum(result.oracle_errors for result in results) / max(scores["words"], 1)}
    return {
        **scores,
        "normalization": normalization,
        "wer_interval": bootstrap_interval(results),
        **(oracle if any(result.nbest for result in results) else {}),
        **_count_kinds(mistakes.elements()),
        "empty_hypotheses": sum(not result.hypothesis for result in results) / max(len(results), 1),
        "real_time_factor": real_time_factor,
        "confusions": [pair._asdict() | {"count": count} for pair, count in mistakes.most_common(_CONFUSIONS)],
        "speakers": _by_speaker(results),
    }


def bootstrap_interval(results: Sequence[Scored]) -> list[float]:
    """The middle 95% of the WERs of sets drawn from the utterances with replacement (Bisani and Ney 2004)."""
    errors = np.array([result.word_errors for result in results])
    words = np.array([len(result.reference.split()) for result in results])
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(results), size=len(results)) for _ in range(_RESAMPLES))
    return np.quantile([errors[draw].sum() / max(words[draw].sum(), 1) for draw in draws], [0.025, 0.975]).tolist()


def utterance_row(result: Scored) -> dict[str, Any]:
    """One line of `--output`."""
    alignment = result.alignment
    row = {name: getattr(result, name) for name in ("id", "speaker", "reference", "hypothesis", "loss")}
    nbest = {"nbest": list(map(dataclasses.asdict, result.nbest))} if result.nbest else {}
    return row | {"errors": result.word_errors, **_count_kinds(alignment), "alignment": alignment, **nbest}


def describe_details(report: Mapping[str, Any]) -> Iterator[str]:
    """Lines for a terminal, on all that a report adds to the scores."""
    yield "95% interval of the WER: {:.2%} to {:.2%}".format(*report["wer_interval"])
    yield f"Texts normalised {DESCRIPTIONS[report['normalization']]} (--normalize={report['normalization']})"
    if "oracle_wer" in report:
        yield f"Oracle WER of the n best: {report['oracle_wer']:.2%}"
    yield "Substitutions {substitutions:,}, deletions {deletions:,}, insertions {insertions:,}".format_map(report)
    yield f"Empty transcripts: {report['empty_hypotheses']:.1%}"
    yield f"Real-time factor: {report['real_time_factor']:.2g}"
    if report["confusions"]:
        yield "Commonest confusions:"
    for row in report["confusions"][:_PRINTED]:
        yield f"  {row['count']:7,}  {row['reference'] or '(nothing)'} -> {row['hypothesis'] or '(nothing)'}"
    if speakers := list(report["speakers"].items()):
        yield "WER by speaker" + f", the worst {_PRINTED} of {len(speakers):,}" * (len(speakers) > _PRINTED) + ":"
    for speaker, scores in speakers[:_PRINTED]:
        yield f"  {scores['wer']:7.2%}  {speaker} ({scores['words']:,} words)"


def _count_kinds(pairs: Iterable[WordPair]) -> dict[str, int]:
    counts = dict.fromkeys(("substitutions", "deletions", "insertions"), 0)
    for reference, hypothesis in pairs:
        if reference != hypothesis:
            counts["insertions" if reference is None else "deletions" if hypothesis is None else "substitutions"] += 1
    return counts


def _by_speaker(results: Sequence[Scored]) -> dict[str, dict[str, float]]:
    """The scores of each speaker that the corpus names, the worst first."""
    groups = defaultdict(list)
    for result in results:
        if result.speaker is not None:
            groups[result.speaker].append(result)
    scores = {speaker: summarize(group) for speaker, group in groups.items()}
    return dict(sorted(scores.items(), key=lambda item: -item[1]["wer"]))
