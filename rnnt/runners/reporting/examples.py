"""Shows a few evaluation utterances on TensorBoard, the same ones each time."""

from collections.abc import Sequence

import numpy as np

from rnnt.data.corpus import Corpus
from rnnt.runners.evaluation.inspection import Inspector
from rnnt.runners.reporting.board import Board
from rnnt.scoring.error_rates import Scored

_MAX_SECONDS = 20  # A longer one would make a poor picture.


class Examples:
    def __init__(self, board: Board, inspector: Inspector, count: int) -> None:
        self._board, self._inspector, self._count = board, inspector, count
        self._with_audio: set[str] = set()

    def show(self, step: int, name: str, corpus: Corpus, results: Sequence[Scored]) -> None:
        """`results` are those of `corpus`, less any that were skipped."""
        if not self._count:
            return
        scored = {result.id: result for result in results}
        rows = [row for row, key in enumerate(corpus.ids()) if key in scored and corpus.durations[row] <= _MAX_SECONDS]
        places = np.linspace(0, len(rows), min(self._count, len(rows)), endpoint=False).astype(int)
        utterances = [corpus[rows[place]] for place in places]
        if utterances:
            self._board.transcripts(step, name, [scored[utterance.id] for utterance in utterances])
        for utterance in utterances:
            self._board.alignment(
                step, self._inspector.lattice(utterance), with_audio=utterance.id not in self._with_audio
            )
            self._with_audio.add(utterance.id)
