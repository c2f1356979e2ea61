"""The share of a trained lattice that needs a backward pass: `python -m tools.benchmarks.occupancy RUN DATA`."""

import sys

import numpy as np
import tensorflow as tf

from rnnt.data.loader import Loader
from rnnt.data.plan import evaluation_batches
from rnnt.data.sources import load_corpus
from rnnt.losses import joint_scores, lattice_scores
from rnnt.losses.fused import cells_that_matter
from rnnt.models import Joiner
from rnnt.runs.folder import RunFolder
from rnnt.structs import Context, Padded


def count_cells(joiner: Joiner, encoded: Padded, predicted: tf.Tensor, labels: Padded) -> tuple[int, int]:
    """A batch's lattice cells, and those of them that the exact loss visits again."""
    arcs = joint_scores(joiner, encoded, predicted, labels, Context())
    kept = cells_that_matter(lattice_scores(arcs, encoded.lengths, labels.lengths).occupancy)
    return int(np.sum(encoded.lengths * (labels.lengths + 1))), int(np.sum(kept))


def main(model_dir: str, data: str) -> None:
    folder, corpus = RunFolder(model_dir), load_corpus(data)
    with folder.config().active():
        recipe, model = folder.build_model()
    folder.load_weights(model)
    loader, counts = Loader(corpus, recipe.encode, model.frontend.sample_rate), []
    for draws in evaluation_batches(corpus, recipe.batch_seconds):
        batch = tf.nest.map_structure(tf.constant, loader.batches(draws)[0])
        outputs = model.encode(batch.audio, Context()), model.predict(batch.labels, Context())
        counts.append(count_cells(model.joiner, *outputs, batch.labels))
    cells, kept = np.sum(counts, axis=0)
    print(f"{kept:,} of {cells:,} cells ({kept / cells:.1%}) get a backward pass.")


if __name__ == "__main__":
    main(*sys.argv[1:])
