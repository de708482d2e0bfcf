"""Turns a teacher's costs into the float32 label that a data set stores."""

from typing import NamedTuple

import numpy as np

from keras_noisy._common.costs import FLOAT32_ROUNDING, LEAST_CAP

#: A cost this high counts as infinite, since float32 could not hold sums of it.
HIGHEST_COST = 1e30

# Float64 costs that differ by no more than this share of the cheapest differ only by rounding.
_FLOAT64_ROUNDING = 1e-12


class CostLabel(NamedTuple):
    """Illegal actions and dead ends cost `cap`, and all other actions less."""

    costs: np.ndarray
    cap: np.float32


def cost_label(
    costs: np.ndarray, legal: np.ndarray, dead_end_cost: float | None
) -> CostLabel | None:
    """Returns a label with the same cheapest actions, or `None` if every action is a dead end."""
    rounding = FLOAT32_ROUNDING if costs.dtype == np.float32 else _FLOAT64_ROUNDING
    costs = costs.astype(np.float64)
    is_alive = legal & (costs < (dead_end_cost or HIGHEST_COST) * (1 - rounding))
    if not is_alive.any():
        return None
    cap = dead_end_cost or max(LEAST_CAP, 2 * costs[is_alive].max())
    cheapest = costs[is_alive].min()
    costs = np.where(is_alive, costs, cap)
    is_tied = is_alive & (costs - cheapest <= rounding * abs(cheapest))
    costs[is_tied] = cheapest
    regrets = costs[~is_tied] - cheapest
    if regrets.min(initial=cap - cheapest) <= 2 * FLOAT32_ROUNDING * abs(cheapest):
        # Float32 would lose the difference. No objective changes when all costs move together.
        costs -= cheapest
        cap -= cheapest
    return CostLabel(costs.astype(np.float32), np.float32(cap))
