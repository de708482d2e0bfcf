"""How long a run and each of its epochs last."""

import math
import sys
from collections.abc import Callable

from keras_noisy.training._progress import Progress

# No run reaches this step.
_ENDLESS = 2**53


class Budget:
    """A number of environment steps.

    Attributes:
        unit: What `length` and `position` count.
        logs_updates: Whether the x-axis of the curves counts updates, and not steps.
        length: How far this run goes.
        total: The same, or `None` if the run has no end in sight.
        epochs: The count of epochs at its end, over all the agent's runs.
    """

    unit = "step"
    logs_updates = False

    def __init__(self, progress: Progress, length: int, per_epoch: int) -> None:
        self.length = length
        self.total: int | None = length
        self.epochs: int | None = progress.epochs + math.ceil(length / per_epoch)
        self._progress = progress
        self._per_epoch = per_epoch
        self._epoch_end = 0

    def position(self) -> int:
        """Returns how far the agent has come, over all its runs."""
        return self._progress.env_steps

    def steps_left(self) -> int:
        """Returns the most steps that this epoch may still take. At 0 or less it is over."""
        return self._epoch_end - self.position()

    def is_over(self, fit_end: int) -> bool:
        return self._progress.stopping or self.position() >= fit_end

    def begin_epoch(self, fit_end: int) -> None:
        # An epoch starts at the last one's planned end, so that overshoots do not add up.
        start = self._epoch_end or self.position()
        skipped = (self.position() - start) // self._per_epoch
        self._epoch_end = min(fit_end, start + self._per_epoch * (skipped + 1))

    def log_step(self, steps_ahead: int = 0) -> int:
        """Returns the place on the x-axis of the curves, after `steps_ahead` more steps."""
        if self.logs_updates:
            return self._progress.updates
        return self._progress.env_steps + steps_ahead

    def where(self) -> str:
        """Names the step or the update at which an update failed."""
        if self.logs_updates:
            return f"update {self._progress.updates + 1}"
        return f"step {self._progress.env_steps}"


class OpenBudget(Budget):
    """Steps until `is_closed`. If a callback asks to stop, the user's loop decides."""

    def __init__(self, progress: Progress, per_epoch: int) -> None:
        super().__init__(progress, length=_ENDLESS, per_epoch=per_epoch)
        self.total = None
        self.epochs = None
        self.is_closed = False

    def is_over(self, fit_end: int) -> bool:
        return self.is_closed


class UpdateBudget(Budget):
    """A number of updates."""

    unit = "update"
    logs_updates = True

    def position(self) -> int:
        return self._progress.updates


class EpochBudget(Budget):
    """A number of epochs of `updates` updates each. `begin` is called at the start of each."""

    unit = "epoch"
    logs_updates = True

    def __init__(
        self, progress: Progress, length: int, updates: int, begin: Callable[[], None]
    ) -> None:
        super().__init__(progress, length=length, per_epoch=1)
        self._updates = updates
        self._begin = begin
        self._epoch = -1
        self._last_update = 0

    def position(self) -> int:
        # The running epoch counts as soon as it has made its updates.
        finished = self._epoch if self.steps_left() else self._epoch + 1
        return max(self._progress.epochs, finished)

    def steps_left(self) -> int:
        return sys.maxsize if self._progress.updates < self._last_update else 0

    def begin_epoch(self, fit_end: int) -> None:
        self._epoch = self._progress.epochs
        self._last_update = self._progress.updates + self._updates
        self._begin()
