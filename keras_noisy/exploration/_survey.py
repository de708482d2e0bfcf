"""What the first steps on a task say about its cells and its rewards."""

from typing import NamedTuple

import numpy as np

from keras_noisy.exploration._cells import Readings

# A reward is common if this share of the steps brings it.
_COMMON = 0.25
# Rewards with more values than these are a measure of something, and no mere events.
_FEW_VALUES = 8
# Such rewards lead the way if the cells explain this share of their variance. Noise has none.
_EXPLAINED = 0.2
# If more of the steps than this have a cell of their own, counts say nothing.
_MOST_NEW_CELLS = 0.9


class Trail(NamedTuple):
    """Steps whose observations are reduced to `Readings`. Each field has a row for each step."""

    checksums: np.ndarray
    quantities: np.ndarray
    next_checksums: np.ndarray
    next_quantities: np.ndarray
    option: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    legal: np.ndarray
    next_legal: np.ndarray

    @property
    def before(self) -> Readings:
        return Readings(self.checksums, self.quantities)

    @property
    def after(self) -> Readings:
        return Readings(self.next_checksums, self.next_quantities)


def usual_reward(rewards: np.ndarray) -> float:
    """Returns the reward of a step on which nothing happens: the best of the common ones."""
    values, counts = np.unique(rewards, return_counts=True)
    common = values[counts >= _COMMON * len(rewards)]
    return float(common.max() if len(common) else np.median(rewards))


def needs_guide(trail: Trail, cells: list[int]) -> bool:
    """Returns whether rewards are rare, and cells recur so that their counts mean something."""
    _, cell_of_step, visits = np.unique(cells, return_inverse=True, return_counts=True)
    if len(visits) > _MOST_NEW_CELLS * len(cells):
        return False
    pays_for_survival = np.mean(trail.reward > 0) > 1 - _COMMON and trail.terminated.any()
    if pays_for_survival:
        return False
    values, counts = np.unique(trail.reward, return_counts=True)
    if len(values) <= _FEW_VALUES or counts.max() > (1 - _COMMON) * len(cells):
        return True
    # Ranks stand for the rewards, so that one wild reward decides nothing.
    ranks = values.searchsorted(trail.reward)
    means = np.bincount(cell_of_step, ranks) / visits
    unexplained = np.square(ranks - means[cell_of_step]).sum() / (len(cells) - len(visits))
    return bool(unexplained > (1 - _EXPLAINED) * ranks.var())
