"""Prioritized replay."""

from typing import Any

import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy._common.schedule import Schedule, Scheduled, ScheduleLike
from keras_noisy.envs import Spaces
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

    def _open(self, spaces: Spaces, rng: np.random.Generator, links: tuple[str, ...]) -> None:
        super()._open(spaces, rng, links)
        try:
            self._tree = SumTree(self._capacity)
        except MemoryError:
            raise self._opened().too_large() from None
        self._largest = 1.0

    def _add(self, rows: Columns) -> np.ndarray:
        slots = super()._add(rows)
        self._tree.set(slots, self._largest)
        return slots

    def _draw(self, batches: int, size: int, step: int) -> tuple[np.ndarray, np.ndarray | None]:
        # One draw from each of `size` equal strata. Equal strata are searched together, which is
        # more cache-friendly.
        shares = (np.arange(size)[:, None] + self._rng.random((size, batches))) / size
        slots = np.minimum(self._tree.find(shares), len(self) - 1).T  # Rounding may overshoot.
        masses = self._tree.masses.take(slots)
        weights = (masses.min(1, keepdims=True) / masses) ** self._beta(step)
        return slots, weights.astype(np.float32)

    def _set_priorities(self, slots: np.ndarray, errors: Any) -> None:
        masses = (np.abs(errors.ravel(), dtype=np.float64) + _SMALLEST_PRIORITY) ** self._alpha
        self._tree.set(slots.ravel(), masses)
        self._largest = max(self._largest, float(masses.max()))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"alpha": self._alpha, "beta": self.beta}

    def get_state(self) -> dict[str, Any]:
        masses = self._tree.masses[: len(self)]
        return super().get_state() | {"masses": masses, "largest_mass": self._largest}

    def set_state(self, state: dict[str, Any]) -> None:
        order = self._opened().set_state(state)
        self._tree, self._largest = SumTree(self._capacity), state.get("largest_mass", 1.0)
        masses = state["masses"][order] if "masses" in state else 1.0  # From a uniform replay.
        self._tree.set(np.arange(len(self)), masses)
