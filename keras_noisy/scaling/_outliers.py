"""Tells a reward that recurs from one that was seen once."""

from typing import Any, NamedTuple

import numpy as np

# It keeps this many of the highest rewards, and as many of the lowest.
_KEPT = 128
# A size recurs once this many rewards of about that size have come, or this many of at least it.
_ALIKE = 3
_AT_LEAST = 8
_SAME_SIZE = 1.25
# A reward is wild if it lies this many times as far from the usual one as any that recurs.
_WILD = 10.0
_WEIGHT_OF_REPEAT = 1 / 256
# The few rewards of a hand-made batch are too few to call one of them wild.
FEWEST_TO_JUDGE = 16


class Limits(NamedTuple):
    """Which rewards count in full. A wild one counts as the farthest that recurs.

    Attributes:
        usual: The median reward.
        reach: How far from it rewards recur.
        low, high: A reward outside these is wild.
        has_wild: Whether one has come.
    """

    usual: float = 0.0
    reach: float = 0.0
    low: float = -np.inf
    high: float = np.inf
    has_wild: float = False

    def apply(self, rewards: np.ndarray, fewest: Any = 1.0, most: Any = 1.0) -> np.ndarray:
        """Limits sums of rewards, whose discounts add up to between `fewest` and `most`."""
        lowest = np.minimum(fewest * self.usual, most * self.usual) - (most - 1) * self.reach
        highest = np.maximum(fewest * self.usual, most * self.usual) + (most - 1) * self.reach
        rewards = np.where(rewards < lowest + self.low - self.usual, lowest - self.reach, rewards)
        return np.where(rewards > highest + self.high - self.usual, highest + self.reach, rewards)


class Extremes:
    """Keeps the highest and the lowest rewards, each with its step, its weight and its mark.

    A loop with a buffer of its own shows a step again and again. So a row of a batch has a mark,
    which is made from its observation, and one that repeats a reward and a mark adds little weight.
    Any other step has the mark NaN, which equals no other.
    """

    def __init__(self) -> None:
        self._table = np.zeros((4, 0))

    @property
    def values(self) -> np.ndarray:
        """The rewards, from the lowest to the highest."""
        return self._table[0]

    def add(self, rewards: np.ndarray, steps: np.ndarray, marks: np.ndarray, oldest: float) -> None:
        """Takes rewards, and forgets those from before the step `oldest`."""
        new = np.stack([rewards, steps, np.ones(len(rewards)), marks])
        table = np.concatenate([self._table, new], axis=1)
        table = _merged(table[:, table[1] >= oldest])
        values, steps, *_ = table
        # Of equal rewards the latest are kept, since they are the last to be forgotten.
        lowest = np.lexsort((-steps, values))[:_KEPT]
        highest = np.lexsort((-steps, -values))[:_KEPT]
        kept = np.union1d(lowest, highest)
        self._table = table[:, kept[np.argsort(values[kept], kind="stable")]]

    def limits(self, usual: float, trusted: float) -> Limits:
        """Returns the limits, given the median reward and the highest that is never wild."""
        reach = self._reach(usual)
        if not reach:
            return Limits(usual)
        low = usual - _WILD * reach
        high = max(usual + _WILD * reach, trusted)
        return Limits(usual, reach, low, high, self.values[0] < low or self.values[-1] > high)

    def get_state(self) -> np.ndarray:
        return self._table

    def set_state(self, state: np.ndarray) -> None:
        self._table = np.array(state)

    def _reach(self, usual: float) -> float:
        offsets = self.values - usual
        order = np.argsort(-np.abs(offsets), kind="stable")[: np.count_nonzero(offsets)]
        offsets = offsets[order]
        weights = self._table[2, order]
        if weights.sum() < _ALIKE and usual:  # All other rewards are equal.
            return float(np.abs(offsets).min(initial=abs(usual)))
        if not len(offsets):
            return 0.0
        # Of a few rewards, the median size recurs. So the first after a run of zeros counts.
        totals = np.cumsum(weights)
        recurs = (totals >= _AT_LEAST) | (totals > totals[-1] / 2)
        ratios = offsets / offsets[:, None]
        recurs |= ((ratios <= 1) & (ratios >= 1 / _SAME_SIZE)) @ weights >= _ALIKE
        return float(abs(offsets[recurs.argmax()]))


def _merged(table: np.ndarray) -> np.ndarray:
    """Joins the columns that have the same reward and the same mark into the earliest of them."""
    if np.isnan(table[3]).all():
        return table
    table = table[:, np.lexsort((table[1], table[3], table[0]))]
    values, _, weights, marks = table
    is_first = np.append(True, (values[1:] != values[:-1]) | (marks[1:] != marks[:-1]))
    added = np.where(is_first, weights, _WEIGHT_OF_REPEAT)
    merged = table[:, is_first]
    merged[2] = np.add.reduceat(added, np.flatnonzero(is_first))
    return merged
