"""Dynamic loss scaling for float16."""

import dataclasses


@dataclasses.dataclass
class LossScale:
    """Halves after an update that was not finite, and doubles after `growth_interval` that were.

    It multiplies the sum of a micro-batch's losses, not their mean, so it settles lower than in other toolkits.

    Attributes:
        value: The present scale.
        growth_interval: The number of finite updates in a row after which it doubles.
        minimum: It is never halved below this.
        finite_run: The number of finite updates since it last changed.
    """

    value: float = 256.0
    growth_interval: int = 1000
    minimum: float = 2.0**-10
    finite_run: int = dataclasses.field(default=0, init=False)

    def adjust(self, finite: bool) -> None:
        """Takes note of an update, given whether its gradient was `finite`."""
        self.finite_run = self.finite_run + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, self.minimum)
        elif self.finite_run >= self.growth_interval:
            self.value, self.finite_run = self.value * 2, 0
