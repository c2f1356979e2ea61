"""Evaluation apart from training: of one checkpoint, or of each as it appears."""

import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rnnt.config.config import Config
from rnnt.data.corpus import Corpus
from rnnt.data.problems import SkipLog
from rnnt.data.sources import load_corpus
from rnnt.data.text import TextNormalizer
from rnnt.decoding.options import SearchOptions
from rnnt.decoding.transcript import Transcript
from rnnt.errors import UserError
from rnnt.exports.folder import ExportFolder
from rnnt.inference.model_backend import RunEngine
from rnnt.inference.recognizer import Recognizer
from rnnt.inference.recording import WHOLE_SECONDS, check_segment_seconds
from rnnt.metrics import keep_metrics, read_metrics
from rnnt.pretrained.open import open_model
from rnnt.recipe import named_sets
from rnnt.runners.evaluator import Evaluator
from rnnt.runners.faults import Watchdog
from rnnt.runners.strategy import Hosts, describe, make_strategy
from rnnt.runners.tensorboard import MetricsLog, describe_scores
from rnnt.runs.checkpoints import DamagedCheckpoint
from rnnt.runs.folder import RunFolder
from rnnt.scoring.report import Evaluation, groups_of
from rnnt.scoring.wer import Alternative, Normalizer, Scored, default_normalization, scoring_normalizer, summarize
from rnnt.system import files

_log = logging.getLogger(__name__)


_POLL_SECONDS = 2.0


class EvaluationJob:
    """Scores a run's checkpoints on `data`, by default the first of its EVAL_DATA. It needs no training corpus.

    Its arguments are the flags of `rnnt evaluate`.
    """

    def __init__(
        self,
        model_dir: str,
        data: Any,
        overrides: Sequence[str],
        devices: str,
        audio_root: str | None,
        skip_bad: bool,
        options: SearchOptions,
        normalize: str | None = None,
        by: Sequence[str] = (),
        segment_seconds: float | None = None,
    ) -> None:
        check_segment_seconds(segment_seconds)
        self._segment_seconds = segment_seconds
        self._folder, self._normalize = open_model(model_dir), normalize
        if not data and not isinstance(self._folder, RunFolder):
            raise UserError(f"{model_dir} is a pretrained model, which has no EVAL_DATA. Name a corpus with --data.")
        self._config = self._folder.config(overrides)
        held_out = path if files.exists(path := self._folder.file("held_out.jsonl")) else None
        sets = named_sets(data or self._config.value("Recipe.eval_data") or held_out)
        if not sets:
            raise UserError(f"{model_dir} was trained without EVAL_DATA. Name a corpus with --data.")
        self._name, source = next(iter(sets.items()))
        self._corpus = load_corpus(source, audio_root=audio_root, skip_bad=skip_bad, columns=None if by else ())
        self._groups = {column: groups_of(self._corpus, column) for column in by}
        clip_seconds = self._folder.record().get("clip_seconds")
        self.hosts = Hosts(make_strategy(devices), Watchdog())
        _log.info("Devices: %s.", describe(self.hosts.strategy))
        with self._config.active():
            with self.hosts.strategy.scope():
                recipe, self._model = self._folder.build_model(for_inference=True)
            self._options = self._folder.search_options(options, recipe)
            self._evaluator = Evaluator(
                recipe, self._model, self.hosts, skip_bad, self._options, normalize, clip_seconds, segment_seconds
            )
            self._config.refuse_unused()

    def score(self, checkpoint: str | int | None = None) -> Evaluation:
        """Loads a checkpoint, by default the best or else the last, and scores it."""
        self._folder.load_weights(self._model, checkpoint)
        runner = self._evaluator.runner
        runner.seconds, runner.samples = 0.0, 0
        with self._config.active():
            results = self._evaluator.score(self._corpus)
        real_time_factor = runner.seconds * self._model.frontend.sample_rate / max(runner.samples, 1)
        return Evaluation(results, real_time_factor, self._evaluator.normalization(self._corpus), self._groups)

    def watch(self, until: int | None = None) -> Iterator[tuple[int, Evaluation]]:
        """Scores each checkpoint that `watch/metrics.jsonl` lacks for this corpus and search.

        Args:
            until: The step of the last checkpoint. By default the TRAIN_STEPS that the run has stored.
        """
        if self.hosts.count > 1:
            raise UserError("--watch runs on one host. Unset TF_CONFIG for it.")
        files.make_dirs(folder := self._folder.file("watch"))
        checkpoints = RunFolder(self._folder.path).checkpoints
        log, data = MetricsLog(folder), self._corpus.fingerprint()
        keep_metrics(folder, lambda row: True)  # Drops a line that a crash cut short.
        given = dataclasses.asdict(self._options) | {
            "normalize": self._normalize,
            "segment_seconds": self._segment_seconds,
        }
        search = " ".join(f"--{name}={value}" for name, value in given.items() if value is not None)
        done = {row["step"] for row in read_metrics(folder) if (row["data"], row.get("search", "")) == (data, search)}
        while max(done, default=0) < (until or self._folder.config().value("Recipe.train_steps")):
            waiting = [step for step in checkpoints.steps() if step not in done]
            if not waiting:
                time.sleep(_POLL_SECONDS)
                continue
            done.add(step := waiting[0])
            try:
                evaluation = self.score(step)
            except UserError as error:
                if step in checkpoints.steps() and not isinstance(error, DamagedCheckpoint):
                    raise
                _log.warning("Step %d was removed or damaged before it could be scored.", step)
                continue
            scores = summarize(evaluation.results) | {"normalization": evaluation.normalization}
            log.write({"split": "eval", "step": step, "set": self._name, **scores, "data": data, "search": search})
            yield step, evaluation


def serve_as_evaluator(
    config: Config, model_dir: str, devices: str, audio_root: str | None, skip_bad: bool
) -> Iterator[str]:
    """What `rnnt train` does in a cluster's evaluator: scores each checkpoint, and yields a line on it."""
    _log.info("TF_CONFIG makes this process the evaluator. It scores the checkpoints of %s.", model_dir)
    wait_for_run(model_dir)
    job = EvaluationJob(model_dir, config.value("Recipe.eval_data"), (), devices, audio_root, skip_bad, SearchOptions())
    for step, evaluation in job.watch(config.value("Recipe.train_steps")):
        yield f"step {step}: {describe_scores(summarize(evaluation.results))}"


def wait_for_run(model_dir: str) -> None:
    """A watcher may be started before its trainer."""
    if model_dir.startswith("hf://") or not isinstance(folder := open_model(model_dir), RunFolder):
        raise UserError(f"{model_dir} is a pretrained model, so it gets no new checkpoints. Leave out --watch.")
    checkpoints = folder.checkpoints
    if not checkpoints.steps():
        _log.info("Waiting for a first checkpoint in %s.", model_dir)
    while not checkpoints.steps():
        time.sleep(_POLL_SECONDS)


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
