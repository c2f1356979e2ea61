"""What training minimises: a model and its losses, from a batch to a loss per utterance."""

from collections.abc import Callable, Mapping, Sequence

import gin

from rnnt.config.ranges import NonNegative
from rnnt.config.registry import build_with
from rnnt.config.validation import checked
from rnnt.losses.base import Loss, build_loss
from rnnt.losses.ctc import CtcLoss
from rnnt.losses.exact import ExactLoss
from rnnt.models.transducer import Transducer
from rnnt.module import Module
from rnnt.structs import Batch, Context, LossOutput


@gin.register
@checked
class TransducerObjective(Module):
    """The default objective: one transducer loss, and optionally CTC, on augmented features.

    Any layer that is built from `model`, keeps it as `self.model` and has this `call` can take its place as
    `Recipe.objective`.

    Args:
        model: The transducer to train. The runner fills it in.
        loss: A class such as `@ExactLoss` or `@PrunedLoss`. It is built with the model's sizes.
        ctc_weight: The weight of an auxiliary `CtcLoss` on the encoder. At 0 there is no CTC head.
        augmentation: A layer from [B, T, D] features and their [B] keys to features, such as `@SpecAugment()`. It acts
            in training only.
        auxiliary_losses: Classes of further losses on the encoder, such as an adversary or a teacher. Each is a
            `Module` that is built with `model` and `classes`, if it takes them. Its `call(batch, encoded, context)`
            returns a [B] float32 loss to add, and named [B] terms to log.
        classes: For each of `Recipe.extra_columns` that holds text, its values. The runner fills it in.
    """

    def __init__(
        self,
        model: Transducer,
        loss: Callable[..., Loss] = ExactLoss,
        ctc_weight: NonNegative = 0.0,
        augmentation: Module | None = None,
        auxiliary_losses: Sequence[Callable[..., Module]] = (),
        classes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        super().__init__("objective")
        self.model = model
        sizes = model.encoder.width, model.predictor.width, model.joiner.vocabulary
        self.loss = build_loss(loss, *sizes)
        self.ctc = build_loss(CtcLoss, *sizes) if ctc_weight else None
        self.ctc_weight = ctc_weight
        self.augmentation = augmentation
        self.auxiliary_losses = [build_with(make, model=model, classes=classes or {}) for make in auxiliary_losses]

    def call(self, batch: Batch, context: Context) -> LossOutput:
        """Runs the model on a batch and computes its losses.

        Args:
            batch: [B, S] audio with [B, U] labels.
            context: Whether this is training, the step, and the source of random keys.

        Returns:
            The [B] loss of each utterance, the batch's [B] weights, and each loss's [B] terms to log.
        """
        features = self.model.frontend(batch.audio)
        if context.training and self.augmentation is not None:
            features = self.augmentation(features, batch.keys)
        encoded = self.model.encoder(features, context)
        predicted = self.model.predict(batch.labels, context)
        inputs = encoded, predicted, batch.labels, self.model.joiner, context
        loss, terms = self.loss(*inputs)
        if self.ctc is not None:
            ctc, ctc_terms = self.ctc(*inputs)
            loss += self.ctc_weight * ctc
            terms = terms | ctc_terms
        for auxiliary in self.auxiliary_losses:
            more, more_terms = auxiliary(batch, encoded, context)
            loss += more
            terms = terms | more_terms
        return LossOutput(loss, batch.weights, terms)
