"""Where a model believes an utterance's tokens to lie, for looking at."""

import dataclasses

import numpy as np
import tensorflow as tf

from rnnt.data.audio import read_utterance
from rnnt.data.corpus import Utterance
from rnnt.losses import joint_scores, lattice_scores
from rnnt.models.transducer import Transducer
from rnnt.ops.compiling import compile_step
from rnnt.recipe import ModelRecipe
from rnnt.structs import Context, Padded


@dataclasses.dataclass(frozen=True, repr=False)
class Lattice:
    """One utterance under a model. `rnnt.plots.alignment` draws it.

    Attributes:
        features: [frames, bins] the encoder's input.
        tokens: The U pieces of the transcript.
        occupancy: [T, U+1] the probability that the alignment is on frame t with u tokens emitted.
    """

    utterance: Utterance
    samples: np.ndarray
    sample_rate: int
    features: np.ndarray
    tokens: list[str]
    occupancy: np.ndarray
    frame_seconds: float


class Inspector:
    def __init__(self, recipe: ModelRecipe, model: Transducer) -> None:
        self._recipe, self._model = recipe, model
        self._compiled = compile_step(self._inspect, tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32))

    def lattice(self, utterance: Utterance) -> Lattice:
        model, labels = self._model, self._recipe.encode(utterance.text)
        samples = read_utterance(utterance, model.frontend.sample_rate)
        features, occupancy = (x.numpy() for x in self._compiled(samples, np.array(labels, np.int32)))
        tokens = [self._recipe.tokenizer.pieces[label] for label in labels]
        return Lattice(utterance, samples, model.frontend.sample_rate, features, tokens, occupancy, model.frame_seconds)

    def _inspect(self, samples: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        model, context = self._model, Context()
        audio, labels = (Padded(x[None], tf.shape(x)) for x in (samples, tokens))
        features = model.frontend(audio)
        encoded = model.encoder(features, context)
        arcs = joint_scores(model.joiner, encoded, model.predict(labels, context), labels, context)
        occupancy = lattice_scores(arcs, encoded.lengths, labels.lengths, model.joiner.moves).occupancy
        return features.values[0], tf.reduce_sum(occupancy[0], axis=-1)
