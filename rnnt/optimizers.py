"""Optimizers and learning-rate schedules.

An optimizer holds no variables and never communicates: it is a pure function from a gradient and its slots to a
direction. `TrainRunner` keeps the slots, and hands it the gradient already reduced, normalised and clipped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple

import gin
import tensorflow as tf

from rnnt.config.ranges import BelowOne, Count, Fraction, Natural, NonNegative, Positive, Range
from rnnt.config.validation import checked
from rnnt.errors import UserError, did_you_mean
from rnnt.module import within

__all__ = [
    "Adam",
    "AdamW",
    "ByPart",
    "CosineSchedule",
    "LinearSchedule",
    "Muon",
    "Optimizer",
    "Rule",
    "Sgd",
    "TransformerSchedule",
    "Weight",
]

Schedule = Callable[[int], float]
"""From the number of updates attempted so far to the next one's learning rate."""

_NO_WARM_UP = (
    "TransformerSchedule decays as sqrt(warmup_steps / step). For no warm-up, set the optimizer's learning_rate to "
    "@CosineSchedule()."
)


@gin.register
@checked
@dataclasses.dataclass
class TransformerSchedule:
    """Rises linearly to `peak`, then falls with the inverse square root of the step (Vaswani et al. 2017).

    Attributes:
        peak: The highest learning rate.
        warmup_steps: The number of updates after which it is reached.
    """

    peak: NonNegative
    warmup_steps: Annotated[int, Range(at_least=1, advice=_NO_WARM_UP)]

    def __call__(self, step: int) -> float:
        progress = (step + 1) / max(self.warmup_steps, 1)
        return self.peak * min(progress, progress**-0.5)


@gin.register
@checked
@dataclasses.dataclass
class CosineSchedule:
    """Rises linearly to `peak`, then follows half a cosine down to `floor` times the peak at `total_steps`.

    Attributes:
        peak: The highest learning rate.
        warmup_steps: The number of updates after which it is reached.
        total_steps: The number of updates after which the rate stays on its floor.
        floor: The last learning rate, as a fraction of the peak.
    """

    peak: NonNegative
    warmup_steps: Natural
    total_steps: Count
    floor: Fraction = 0.01

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.peak * (step + 1) / self.warmup_steps
        progress = min((step - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1), 1.0)
        return self.peak * (self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2)


@gin.register
@checked
@dataclasses.dataclass
class LinearSchedule:
    """Rises linearly to `peak`, stays there, then falls linearly to zero: warmup-stable-decay (Hägele et al. 2024).

    Attributes:
        peak: The highest learning rate.
        warmup_steps: The number of updates after which it is reached.
        total_steps: The number of updates after which the rate would reach zero. It stays at its last value.
        decay_fraction: The last fraction of `total_steps`, over which the rate falls.
    """

    peak: NonNegative
    warmup_steps: Natural
    total_steps: Count
    decay_fraction: Fraction = 0.7

    def __call__(self, step: int) -> float:
        rise = (step + 1) / max(self.warmup_steps, 1)
        fall = max(self.total_steps - step, 1) / max(self.decay_fraction * self.total_steps, 1)
        return self.peak * min(rise, 1.0, fall)


class Weight(NamedTuple):
    """A trainable weight, as an optimizer is told of it.

    Attributes:
        name: The attributes that lead to it, less a leading `model/`, as in `encoder/blocks/3/first/expand/kernel`.
        shape: Its shape. A `Linear` layer's kernel is [inputs, outputs].
    """

    name: str
    shape: tuple[int, ...]

    def within(self, part: str) -> bool:
        """Returns whether the weight lies in a submodule such as `encoder` or `encoder/blocks/3`."""
        return within(part.lstrip("/"), self.name)


class Rule(NamedTuple):
    """How one weight is updated: `weight -= rate_factor * learning_rate * (direction + weight_decay * weight)`.

    Attributes:
        optimizer: It gives the direction and the learning rate.
        rate_factor: Multiplies that learning rate.
        weight_decay: Decoupled weight decay.
    """

    optimizer: "Optimizer"
    rate_factor: float = 1.0
    weight_decay: float = 0.0


@checked
class Optimizer:
    """The base of all optimizers.

    A subclass overrides `direction` if it treats every number alike, or `weight_direction` if it needs a weight's
    shape or value. It overrides `rules` to give some weights another rate, decay or optimizer.

    Args:
        learning_rate: A number, or a function from the step to one.
        clip_norm: The gradient's largest global norm, or None for no clipping.

    Attributes:
        slots: The names of the tensors that it keeps for each weight between updates. They start at zero.
        weight_decay: Decoupled decay, per unit of learning rate. It spares vectors: biases and norms.
    """

    slots: tuple[str, ...] = ()
    weight_decay = 0.0

    def __init__(self, learning_rate: float | Schedule, clip_norm: Positive | None) -> None:
        self._learning_rate = learning_rate
        self.clip_norm = clip_norm

    def learning_rate(self, step: int) -> float:
        """Returns the learning rate of the update that follows `step` attempted ones."""
        return self._learning_rate(step) if callable(self._learning_rate) else self._learning_rate

    def rules(self, weights: Sequence[Weight]) -> dict[str, Rule]:
        """Decides how each weight is updated. It is called once, before training.

        Args:
            weights: All that this optimizer is responsible for.

        Returns:
            A rule for each, by the weight's name.
        """
        return {weight.name: Rule(self, 1.0, self.weight_decay * (len(weight.shape) > 1)) for weight in weights}

    def direction(
        self, gradient: tf.Tensor, slots: Sequence[tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Computes the update of all its weights at once, laid end to end, which XLA fuses into one kernel.

        Args:
            gradient: [N] float32, of the mean loss.
            slots: [N] float32 for each name in `slots`.
            count: A float32 scalar: the number of this update among the applied ones, from 1.

        Returns:
            The [N] direction, which is subtracted from the weights per unit of learning rate, and the new slots.
        """
        raise NotImplementedError(f"{type(self).__name__} must override direction or weight_direction.")

    def weight_direction(
        self, weight: Weight, value: tf.Tensor, gradient: tf.Tensor, slots: Sequence[tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Computes the update of one weight. If a subclass overrides it, it is called in the place of `direction`.

        Args:
            weight: Its name and shape.
            value: Its present value, in float32.
            gradient: In its shape.
            slots: One for each name in `slots`, in the shapes that `slot_shapes` gives.
            count: As for `direction`.

        Returns:
            The direction in the weight's shape, and the new slots. By default those of `direction`.
        """
        flat_slots = [tf.reshape(slot, [-1]) for slot in slots]
        direction, new = self.direction(tf.reshape(gradient, [-1]), flat_slots, count)
        return tf.reshape(direction, weight.shape), [tf.reshape(slot, weight.shape) for slot in new]

    def slot_shapes(self, weight: Weight) -> Sequence[Sequence[int]]:
        """Returns the shape of each slot that `weight_direction` gets for `weight`; by default the weight's own."""
        return [weight.shape] * len(self.slots)


@gin.register
@checked
class Sgd(Optimizer):
    """Gradient descent with momentum.

    Args:
        learning_rate: A number, or a function from the step to one.
        momentum: The fraction of the velocity that is carried to the next update.
        clip_norm: The gradient's largest global norm, or None for no clipping.
    """

    slots = ("velocity",)

    def __init__(
        self, learning_rate: NonNegative | Schedule, momentum: BelowOne = 0.9, clip_norm: Positive | None = None
    ) -> None:
        super().__init__(learning_rate, clip_norm)
        self.momentum = momentum

    def direction(
        self, gradient: tf.Tensor, slots: Sequence[tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        velocity = self.momentum * slots[0] + gradient
        return velocity, [velocity]


@gin.register
@checked
class Adam(Optimizer):
    """Adam (Kingma and Ba 2015).

    Args:
        learning_rate: A number, or a function from the step to one.
        beta_1: The decay of the gradient's EMA.
        beta_2: The decay of the EMA of its square.
        epsilon: Added to the root of that square.
        clip_norm: The gradient's largest global norm, or None for no clipping.
    """

    slots = ("mean", "square")

    def __init__(
        self,
        learning_rate: NonNegative | Schedule,
        beta_1: BelowOne = 0.9,
        beta_2: BelowOne = 0.98,
        epsilon: Positive = 1e-9,
        clip_norm: Positive | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon

    def direction(
        self, gradient: tf.Tensor, slots: Sequence[tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        mean = self.beta_1 * slots[0] + (1 - self.beta_1) * gradient
        square = self.beta_2 * slots[1] + (1 - self.beta_2) * tf.square(gradient)
        size = tf.sqrt(square / (1 - self.beta_2**count)) + self.epsilon
        return mean / (1 - self.beta_1**count) / size, [mean, square]


@gin.register
@checked
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019), which spares biases and norms.

    It has `Adam`'s settings, and this:

    Args:
        weight_decay: The fraction by which an update shrinks each matrix, per unit of learning rate.
    """

    def __init__(
        self,
        learning_rate: NonNegative | Schedule,
        beta_1: BelowOne = 0.9,
        beta_2: BelowOne = 0.98,
        epsilon: Positive = 1e-9,
        clip_norm: Positive | None = None,
        weight_decay: NonNegative = 0.01,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, clip_norm)
        self.weight_decay = weight_decay


@gin.register
@checked
class Muon(Optimizer):
    """Muon (Jordan et al. 2024) for the encoder's matrices: Nesterov momentum, with its singular values set near 1.

    The update is scaled to the size of AdamW's (Liu et al. 2025), so both share a learning rate and a weight decay.
    It is computed in float32 from the all-reduced gradient, so replicas and mixed precision do not change it.

    Args:
        others: The optimizer of vectors, convolution filters, the predictor, the joiner and the losses. Its learning
            rate, `clip_norm` and weight decay apply to the encoder's matrices too.
        momentum: The fraction of the velocity that is carried to the next update.
        iterations: Of Newton-Schulz. Each raises small singular values by a factor of 3.4.
    """

    slots = ("momentum",)

    def __init__(self, others: Optimizer, momentum: BelowOne = 0.95, iterations: Count = 5) -> None:
        super().__init__(check_optimizer(others).learning_rate, others.clip_norm)
        self.others = others
        self.momentum = momentum
        self.iterations = iterations
        self.weight_decay = others.weight_decay

    def rules(self, weights: Sequence[Weight]) -> dict[str, Rule]:
        matrices = [weight for weight in weights if _is_encoder_matrix(weight)]
        rest = [weight for weight in weights if not _is_encoder_matrix(weight)]
        return super().rules(matrices) | self.others.rules(rest)

    def weight_direction(
        self, weight: Weight, value: tf.Tensor, gradient: tf.Tensor, slots: Sequence[tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        velocity = self.momentum * slots[0] + gradient
        direction = _orthogonalizer(weight.shape, self.iterations)(gradient + self.momentum * velocity)
        return 0.2 * math.sqrt(max(weight.shape)) * direction, [velocity]


def _is_encoder_matrix(weight: Weight) -> bool:
    """A depthwise kernel has two axes too, but is a list of unrelated filters."""
    return weight.within("encoder") and len(weight.shape) == 2 and "depthwise" not in weight.name


@functools.cache
def _orthogonalizer(shape: tuple[int, ...], iterations: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """Traced and compiled once for each shape, of which an encoder has only a few."""
    function = functools.partial(_orthogonalized, iterations=iterations)
    return tf.function(function, input_signature=[tf.TensorSpec(shape)], jit_compile=True, autograph=False)


def _orthogonalized(matrix: tf.Tensor, iterations: int) -> tf.Tensor:
    """Drives the singular values towards 1 by the quintic Newton-Schulz iteration, on the smaller Gram matrix."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    linear = 3.4445 * tf.eye(min(matrix.shape))
    x = tf.math.l2_normalize(matrix, epsilon=1e-30)
    for _ in range(iterations):
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        factor = linear - 4.7750 * gram + 2.0315 * (gram @ gram)
        x = x @ factor if is_tall else factor @ x
    return x


@gin.register
@checked
class ByPart(Optimizer):
    """Gives submodules of a model their own learning rate, weight decay or optimizer.

    A submodule is a prefix of weights' names, such as "encoder", "encoder/blocks/0", "predictor", "joiner" or "ctc".
    Where several submodules of one setting hold a weight, the longest counts.

    Args:
        default: The optimizer of all other weights. Its `clip_norm` applies to the whole gradient, and its learning
            rate is the one that is logged.
        rate_factors: By submodule, a factor on the learning rate, as in `{'encoder': 0.1}`.
        weight_decays: By submodule, the decay of its matrices.
        optimizers: By submodule, another optimizer, with its own schedule.

    Raises:
        UserError: If an optimizer has another `clip_norm`, or a submodule holds no trained weight.
    """

    def __init__(
        self,
        default: Optimizer,
        rate_factors: Mapping[str, NonNegative] | None = None,
        weight_decays: Mapping[str, NonNegative] | None = None,
        optimizers: Mapping[str, Optimizer] | None = None,
    ) -> None:
        super().__init__(check_optimizer(default).learning_rate, default.clip_norm)
        self.default = default
        self.optimizers = dict(optimizers or {})
        self.rate_factors = dict(rate_factors or {})
        self.weight_decays = dict(weight_decays or {})
        for part, optimizer in self.optimizers.items():
            if check_optimizer(optimizer).clip_norm not in (None, self.clip_norm):
                raise UserError(
                    f"The optimizer of {part!r} has a clip_norm of {optimizer.clip_norm}, but the whole gradient is "
                    f"clipped at once, to ByPart.default's {self.clip_norm}. Make them equal, or the submodule's None."
                )

    def rules(self, weights: Sequence[Weight]) -> dict[str, Rule]:
        optimizers = _by_weight("optimizers", self.optimizers, weights)
        factors = _by_weight("rate_factors", self.rate_factors, weights)
        decays = _by_weight("weight_decays", self.weight_decays, weights)
        rules: dict[str, Rule] = {}
        for optimizer in (self.default, *self.optimizers.values()):
            own = [weight for weight in weights if optimizers.get(weight.name, self.default) is optimizer]
            if own:
                rules |= optimizer.rules(own)
        for name, shape in weights:
            optimizer, factor, decay = rules[name]
            if len(shape) > 1:
                decay = decays.get(name, decay)
            rules[name] = Rule(optimizer, factor * factors.get(name, 1.0), decay)
        return rules


def check_optimizer(optimizer: object) -> Optimizer:
    """Returns `optimizer` if it is one of ours, and otherwise raises a `UserError` that names them."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    if issubclass(kind, Optimizer):
        raise UserError(
            f"The optimizer is the class {kind.__name__}, not an instance. In gin write @{kind.__name__}()."
        )
    is_keras = any(base.__module__.startswith(("keras.", "tf_keras.")) for base in kind.__mro__)
    cause = "a Keras optimizer, which would sum and clip each replica's gradient again" if is_keras else "no optimizer"
    raise UserError(
        f"{kind.__name__} is {cause}. Use rnnt.optimizers.Adam, AdamW or Sgd, or subclass rnnt.optimizers.Optimizer."
    )


def _by_weight(setting: str, by_part: Mapping, weights: Sequence[Weight]) -> dict:
    """For each weight that lies in one of the submodules, the value of the longest such one."""
    values: dict = {}
    for part in sorted(by_part, key=len):
        names = [weight.name for weight in weights if weight.within(part)]
        if not names:
            depth = part.count("/") + 1
            parts = dict.fromkeys("/".join(weight.name.split("/")[:depth]) for weight in weights)
            hint = did_you_mean(part, parts) or f" Choose from {', '.join(parts)}."
            raise UserError(f"ByPart.{setting} names {part!r}, which holds no trained weight.{hint}")
        values |= dict.fromkeys(names, by_part[part])
    return values
