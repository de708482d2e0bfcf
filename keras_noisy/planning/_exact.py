"""Value iteration over every state that is reachable from a start state."""

import time
from array import array

import numpy as np

from keras_noisy.planning._task import Task

# Enumerating this many takes about two seconds. Beyond that, heuristic search is faster.
_MOST_STATES, _MOST_OUTCOMES = 50_000, 500_000
# The states of a problem with very many propositions reach this first.
_MOST_STATE_BYTES = 500_000_000
# In `Task.cost_unit`. It is far below the difference within which two actions are equally good.
_PRECISION = 1e-7


class TooLargeError(Exception):
    """There are too many states to list, or to solve in time."""


def solve(
    task: Task, start: int, dead_end_cost: float, deadline: float
) -> tuple[dict[int, float], dict[int, float]]:
    """Returns each state's optimal expected cost, and the fewest steps that achieve it.

    The steps are worked out only for a task with free actions, where a loop may cost nothing.
    """
    precision = _PRECISION * task.cost_unit
    most_states = min(_MOST_STATES, _MOST_STATE_BYTES * 8 // len(task.propositions))
    states, numbers = [start], {start: 0}
    # A choice is a (state, action) pair. Each outcome belongs to one choice.
    listed_owners, listed_choices, listed_targets = array("q"), array("q"), array("q")
    listed_chances, listed_costs, goals = array("d"), array("d"), []
    for number, state in enumerate(states):
        is_large = len(states) > most_states or len(listed_targets) > _MOST_OUTCOMES
        if is_large or time.monotonic() > deadline:
            raise TooLargeError
        if task.is_goal(state):
            goals.append(number)
            continue
        for action in task.legal(state):
            for chance, cost, after in task.outcomes(state, action):
                if after not in numbers:
                    numbers[after] = len(states)
                    states.append(after)
                listed_choices.append(len(listed_owners))
                listed_targets.append(numbers[after])
                listed_chances.append(chance)
                listed_costs.append(cost)
            listed_owners.append(number)
    owners, choices, targets, chances, costs = map(
        np.asarray, (listed_owners, listed_choices, listed_targets, listed_chances, listed_costs)
    )

    def expected(costs: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(choices, chances * (costs + values[targets]), len(owners))

    def iterate(values: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Iterates down from upper bounds, so a zero-cost loop with no goal stays a dead end."""
        while time.monotonic() < deadline:
            before = values.copy()
            np.minimum.at(values, owners, expected(costs, values))
            if (before - values).max() < precision:
                return values
        raise TooLargeError

    values = np.full(len(states), dead_end_cost)
    values[goals] = 0
    values = iterate(values, costs)
    steps = np.zeros(0)
    if task.has_free_actions:
        is_best = expected(costs, values) < values[owners] + 100 * precision
        steps = np.where(values < dead_end_cost, 1e9, 0)
        steps[goals] = 0
        steps = iterate(steps, np.where(is_best[choices], 1, 1e12))
    return (
        dict(zip(states, values.tolist(), strict=True)),
        dict(zip(states, steps.tolist(), strict=False)),
    )
