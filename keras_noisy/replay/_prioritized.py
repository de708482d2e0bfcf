"""Prioritized replay."""

from typing import Any

import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy._common.schedule import Schedule, Scheduled, ScheduleLike
from keras_noisy.replay._setup import Setup
from keras_noisy.replay._sum_tree import SumTree
from keras_noisy.replay._transition import Columns
from keras_noisy.replay._uniform import Uniform

_SMALLEST_PRIORITY = 1e-6


@register
class Prioritized(Uniform):
    """Draws a transition more often the larger its last error was (Schaul et al., 2016).

    The probability is proportional to `(|error| + 1e-6)**alpha`, and a new transition gets the
    largest so far. Each loss is weighted by `probability**-beta`, over the minibatch's largest.
    Priorities are written after each burst of updates.

    Args:
        capacity: The most transitions that it holds.
        alpha: How much the error counts: 0 is uniform.
        beta: How far the weights undo the bias: 1 is fully. A number, or `(step, value)` points.

    Examples:
        >>> agent = kn.agents.DQN(replay=kn.replay.Prioritized(100_000, alpha=0.6))
    """

    beta = Scheduled(0, 1)
    _beta: Schedule

    def __init__(
        self, capacity: int, alpha: float = 0.5, beta: ScheduleLike = ((0, 0.4), (100_000, 1.0))
    ) -> None:
        super().__init__(capacity)
        self._alpha = checks.number("alpha", alpha, 0, 1)
        self.beta = beta

    @property
    def alpha(self) -> float:
        """How much the error counts."""
        return self._alpha

    def open(self, setup: Setup) -> None:
        super().open(setup)
        try:
            self._tree = SumTree(self.capacity)
        except MemoryError:
            raise self.storage.too_large() from None
        self._largest = 1.0

    def store(self, rows: Columns) -> np.ndarray:
        slots = super().store(rows)
        self._tree.set(slots, self._largest)
        return slots

    def draw(self, shape: tuple[int, int], step: int) -> tuple[np.ndarray, np.ndarray]:
        batches, size = shape
        # A minibatch has one draw from each of `size` equal strata. The draws of one stratum are
        # searched together, which is more cache-friendly.
        shares = (np.arange(size)[:, None] + self.setup.rng.random((size, batches))) / size
        slots = np.minimum(self._tree.find(shares), len(self) - 1).T  # Rounding may overshoot.
        masses = self._tree.masses.take(slots)
        weights = (masses.min(1, keepdims=True) / masses) ** self._beta(step)
        return slots, weights

    def update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        masses = (np.abs(errors, dtype=np.float64) + _SMALLEST_PRIORITY) ** self._alpha
        self._tree.set(slots, masses)
        self._largest = max(self._largest, float(masses.max()))

    def get_state(self) -> dict[str, Any]:
        masses = self._tree.masses[: len(self)]
        return super().get_state() | {"masses": masses, "largest_mass": self._largest}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._tree = SumTree(self.capacity)
        self._largest = state.get("largest_mass", 1.0)
        masses = 1.0  # The state of a uniform replay has none.
        if "masses" in state:
            masses = state["masses"][self.storage.kept_slots(state)]
        self._tree.set(np.arange(len(self)), masses)
