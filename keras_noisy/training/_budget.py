"""How long a `fit` and each of its epochs last."""

import math
import sys
from typing import Any

from keras_noisy.training._progress import Progress


class Budget:
    """A number of environment steps.

    Attributes:
        length: How far this `fit` goes, in `unit`s.
        total: The same, or `None` if it has no end in sight.
        epochs: The count of epochs at its end, over all `fit` calls.
    """

    unit = "step"

    def __init__(self, progress: Progress, length: int, per_epoch: int) -> None:
        self._progress, self._per_epoch, self._epoch_end = progress, per_epoch, 0
        self.length = length
        self.total: int | None = length
        self.epochs: int | None = progress.epochs + math.ceil(length / per_epoch)

    def position(self) -> int:
        """Returns how far the agent has come, over all its `fit` calls."""
        return self._progress.env_steps

    def steps_left(self) -> int:
        """Returns the most steps that this epoch may still take. At 0 or less it is over."""
        return self._epoch_end - self.position()

    def is_over(self, fit_end: int) -> bool:
        return self._progress.stopping or self.position() >= fit_end

    def begin_epoch(self, fit_end: int) -> None:
        # Measured from the planned end, so that a vector step's overshoot does not add up.
        start, length = self._epoch_end or self.position(), self._per_epoch
        self._epoch_end = min(fit_end, start + length * ((self.position() - start) // length + 1))

    def log_step(self, steps_ahead: int = 0) -> int:
        """Returns the place on the x-axis of the curves, after `steps_ahead` more steps."""
        return self.position() + steps_ahead

    def where(self) -> str:
        return f"step {self.position()}"


class OpenBudget(Budget):
    """Steps until `is_closed`. A callback that asks to stop is the owner's to obey."""

    is_closed = False

    def __init__(self, progress: Progress, per_epoch: int) -> None:
        super().__init__(progress, 2**53, per_epoch)
        self.total = self.epochs = None

    def is_over(self, fit_end: int) -> bool:
        return self.is_closed


class UpdateBudget(Budget):
    """A number of updates."""

    unit = "update"

    def position(self) -> int:
        return self._progress.updates

    def where(self) -> str:
        return f"update {self.position() + 1}"


class EpochBudget(Budget):
    """A number of epochs of `updates` updates each. `begin` is called at the start of each."""

    unit = "epoch"

    def __init__(self, progress: Progress, length: int, updates: int, begin: Any) -> None:
        super().__init__(progress, length, 1)
        self._updates, self._begin = updates, begin
        self._epoch, self._last_update = -1, 0

    def position(self) -> int:
        return max(self._progress.epochs, self._epoch + (not self.steps_left()))

    def steps_left(self) -> int:
        return sys.maxsize if self._progress.updates < self._last_update else 0

    def begin_epoch(self, fit_end: int) -> None:
        self._epoch, self._last_update = self._progress.epochs, self.log_step() + self._updates
        self._begin()

    def log_step(self, steps_ahead: int = 0) -> int:
        """Updates, since training on a data set need take no environment step."""
        return self._progress.updates

    def where(self) -> str:
        return f"update {self._progress.updates + 1}"
