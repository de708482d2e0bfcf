"""What every estimator takes and gives."""

import math
from typing import NamedTuple

import numpy as np

from keras_noisy.actions import Actions
from keras_noisy.estimates._points import action_points

# A range has about so many amounts that do not agree with each other.
_AMOUNTS_IN_A_RANGE = 10


class Steps(NamedTuple):
    """The rows of a log.

    Attributes:
        points: The observations.
        taken: The actions, in the network's form and flat.
    """

    actions: Actions
    points: np.ndarray
    taken: np.ndarray
    rewards: np.ndarray

    @property
    def alternatives(self) -> float:
        """How many actions there are that do not agree with each other."""
        amounts = self.taken.shape[1] - len(self.actions.choices)
        return math.prod(self.actions.choices) * float(_AMOUNTS_IN_A_RANGE) ** min(amounts, 9)

    def joined(self, points: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Returns a point for each pair of an observation and an action."""
        return np.concatenate([points, action_points(self.actions, actions)], axis=1)


class Estimate(NamedTuple):
    """A return and its 95% interval.

    Attributes:
        coverage: The share of the log's states near which it has tried the policy's action.
    """

    value: float
    low: float = math.nan
    high: float = math.nan
    coverage: float = math.nan


def t_quantile(freedom: float) -> float:
    """Returns the 97.5% point of Student's t, to within 1% from three degrees of freedom on."""
    return 1.96 + 2.373 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
