"""Bounds on the Q-values of a data set, used to detect divergence."""

import collections
import math
from collections.abc import Callable

import numpy as np

from keras_noisy.replay import Dataset

# Values are averaged over windows of this many updates, and judged by the last few windows.
_WINDOW_UPDATES = 250
_WINDOWS = 4


class ValueLimits:
    """Knows what a data set's rewards could add up to, and raises if values run away from that.

    Args:
        data: The data set.
        gamma: The discount.
        get_step_error: Returns how far a sound run's value may lie from its one-step target. The
            conservative penalty moves values by up to that much, and such errors add up along an
            episode.

    Attributes:
        low, high: The bounds of a discounted sum of the logged rewards.
    """

    def __init__(self, data: Dataset, gamma: float, get_step_error: Callable[[], float]) -> None:
        self.high = _highest_return(data.rewards, data.terminations, gamma)
        self.low = -_highest_return(-data.rewards, data.terminations, gamma)
        self._has_rewards = bool(data.rewards.any())
        self._horizon = _horizon(data.terminations, gamma)
        self._get_step_error = get_step_error
        self._bonus = 0.0
        self._values: list[float] = []
        self._updates = 0
        self._excesses: collections.deque[float] = collections.deque(maxlen=_WINDOWS)

    def allow_bonus(self, size: float) -> None:
        """Makes room for a bonus of up to `size` on each reward, which an add-on has paid."""
        self._bonus = max(self._bonus, size)

    def watch(self, values: np.ndarray, updates: int) -> None:
        """Takes the policy's mean values in a burst of `updates` updates.

        Raises:
            FloatingPointError: If they have been far outside the bounds for the last windows, and
                are not on their way back, as those of a network that started far off would be.
        """
        self._values += values.tolist()
        self._updates += updates
        if self._updates < _WINDOW_UPDATES or not self._values:
            return
        value = float(np.mean(self._values))
        self._values = []
        self._updates = 0
        excess = self._excess(value)
        if excess > 0:
            self._excesses.append(excess)
        else:
            self._excesses.clear()
        if len(self._excesses) == _WINDOWS and excess >= max(self._excesses):
            raise FloatingPointError(
                f"The values are running away: the policy's is {value:.4g}, and the logged rewards "
                f"can add up to {self.low:.4g} to {self.high:.4g}. Train a new agent with a higher "
                "`conservatism`, or with a lower learning rate."
            )

    def _excess(self, value: float) -> float:
        """Returns how far `value` lies beyond all that a sound run could reach."""
        if not self._has_rewards:  # Every policy is then as good as any other.
            return 0.0
        low = min(self.low, 0.0)  # A new network's values start near 0.
        high = max(self.high, 0.0)
        size = max((abs(bound) for bound in (low, high) if math.isfinite(bound)), default=0.0)
        room = max(size, self._get_step_error() * self._horizon)
        return max(value - high, low - value) - room - self._bonus * self._horizon


def _highest_return(rewards: np.ndarray, terminations: np.ndarray, gamma: float) -> float:
    """Returns the larger of two returns: ending at once, and earning the best reward for ever.

    The return of an episode that goes on for a while and then ends lies between those two.
    """
    ending = float(rewards[terminations].max(initial=-np.inf))
    if terminations.all():
        return ending
    best = float(rewards[~terminations].max())
    if gamma < 1:
        return max(ending, best / (1 - gamma))
    if best > 0:
        return math.inf
    return max(ending, best)


def _horizon(terminations: np.ndarray, gamma: float) -> float:
    """Returns over how many steps an error may add up."""
    if terminations.all():
        return 1.0
    if gamma < 1:
        return 1 / (1 - gamma)
    return len(terminations) / max(1, int(terminations.sum()))
