"""Scores what only a `Recognizer` runs: an export, or a model behind a sliding window."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

import numpy as np

from rnnt.data.corpus import Corpus
from rnnt.data.skipping import SkipLog
from rnnt.data.sources import load_corpus
from rnnt.data.text import TextNormalizer
from rnnt.decoding import SearchOptions
from rnnt.decoding.recording import WHOLE_SECONDS
from rnnt.decoding.transcript import Transcript
from rnnt.errors import UserError
from rnnt.inference.exports.folder import ExportFolder
from rnnt.inference.recognizer import Recognizer
from rnnt.inference.run_engine import RunEngine
from rnnt.scoring.error_rates import Alternative, Scored
from rnnt.scoring.groups import groups_of
from rnnt.scoring.normalization import Normalizer, default_normalization, scoring_normalizer
from rnnt.scoring.report import Evaluation


def evaluate_recognizer(
    model_dir: str,
    checkpoint: str | int | None,
    data: Sequence[str] | None,
    overrides: Sequence[str],
    audio_root: str | None,
    skip_bad: bool,
    options: SearchOptions,
    normalize: str | None,
    by: Sequence[str],
    segment_seconds: float | None,
) -> Evaluation:
    """Scores a corpus as `EvaluationJob` does, but without a loss. Its arguments are the flags of `rnnt evaluate`."""
    if not data:
        raise UserError("An export, or a model behind a sliding window, needs a corpus. Name one with --data.")
    corpus = load_corpus(data, audio_root=audio_root, skip_bad=skip_bad, columns=None if by else ())
    groups = {column: groups_of(corpus, column) for column in by}
    recognizer = Recognizer.load(
        model_dir, checkpoint, overrides, segment_seconds=segment_seconds, **dataclasses.asdict(options)
    )
    name, normalizer = _normalization(recognizer, model_dir, corpus, normalize)
    list(recognizer.transcribe_many([corpus[int(np.argmin(corpus.durations))]]))  # Tracing is not timed.
    began, skip_log, results = time.perf_counter(), SkipLog(), {}
    for index, found in _transcripts(recognizer, corpus, cuts_all=bool(segment_seconds)):
        if isinstance(found, UserError):
            if not skip_bad:
                raise found
            skip_log.add(found)
            continue
        row, nbest = corpus[index], tuple(Alternative(normalizer(each.text), each.score) for each in found.nbest)
        results[index] = Scored(row.id, row.speaker, normalizer(row.text), normalizer(found.text), None, nbest)
    skip_log.summarize()
    real_time_factor = (time.perf_counter() - began) / float(corpus.durations.sum())
    return Evaluation([results[index] for index in sorted(results)], real_time_factor, name, groups)


def _normalization(recognizer: Recognizer, model_dir: str, corpus: Corpus, name: str | None) -> tuple[str, Normalizer]:
    engine = recognizer._engine
    if isinstance(engine, RunEngine):
        own = engine.normalizer
    elif settings := ExportFolder(model_dir).settings().normalizer:
        own = TextNormalizer(**settings)
    elif name == "model":
        raise UserError(f"{model_dir} does not know its run's normaliser. Choose another --normalize.")
    else:
        own, name = TextNormalizer(), name or "basic"
    name = name or default_normalization(engine.tokenizer, own, corpus.texts())
    return name, scoring_normalizer(name, own)


def _transcripts(
    recognizer: Recognizer, corpus: Corpus, cuts_all: bool
) -> Iterator[tuple[int, Transcript | UserError]]:
    """Each utterance's, with its index. As for a run, only the very long ones are cut."""
    whole = recognizer
    if not cuts_all and not recognizer._engine.slides:
        whole = Recognizer(recognizer._engine, max(recognizer.segment_seconds, WHOLE_SECONDS))
    is_long = corpus.durations > whole.segment_seconds
    for each, rows in ((whole, np.flatnonzero(~is_long).tolist()), (recognizer, np.flatnonzero(is_long).tolist())):
        yield from zip(rows, each.transcribe_many(map(corpus.__getitem__, rows)), strict=True)
