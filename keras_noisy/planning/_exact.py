"""Value iteration over every state that is reachable from a start state."""

import time
from array import array
from typing import NamedTuple

import numpy as np

from keras_noisy.planning._task import Task

# Enumerating this many takes about two seconds. Beyond that, heuristic search is faster.
_MOST_STATES = 50_000
_MOST_OUTCOMES = 500_000
# The states of a problem with very many propositions reach this first.
_MOST_STATE_BYTES = 500_000_000
# In `Task.cost_unit`. It is far below the difference within which two actions are equally good.
_PRECISION = 1e-7


class TooLargeError(Exception):
    """There are too many states to list, or to solve in time."""


class _StateSpace(NamedTuple):
    """Every reachable state, by number. A choice is a legal action in a state.

    Attributes:
        goals: The numbers of the goal states.
        owners: The state of each choice.
        choices, targets, chances, costs: Each outcome's choice, next state, probability and cost.
    """

    states: list[int]
    goals: list[int]
    owners: np.ndarray
    choices: np.ndarray
    targets: np.ndarray
    chances: np.ndarray
    costs: np.ndarray

    def expected(self, costs: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Returns each choice's expected cost, given that of each outcome and of each state."""
        weighted = self.chances * (costs + values[self.targets])
        return np.bincount(self.choices, weighted, len(self.owners))


def solve(
    task: Task, start: int, dead_end_cost: float, deadline: float
) -> tuple[dict[int, float], dict[int, float]]:
    """Returns each state's optimal expected cost, and the fewest steps that achieve it.

    The steps are worked out only for a task with free actions, where a loop may cost nothing.
    """
    precision = _PRECISION * task.cost_unit
    space = _list_states(task, start, deadline)
    values = np.full(len(space.states), dead_end_cost)
    _iterate(space, values, space.costs, precision, deadline)
    value_of = dict(zip(space.states, values.tolist(), strict=True))
    if not task.has_free_actions:
        return value_of, {}

    # A second problem, in which a best action costs one step and any other is out of the question.
    is_best = space.expected(space.costs, values) < values[space.owners] + 100 * precision
    steps = np.where(values < dead_end_cost, 1e9, 0)
    _iterate(space, steps, np.where(is_best[space.choices], 1, 1e12), precision, deadline)
    return value_of, dict(zip(space.states, steps.tolist(), strict=True))


def _list_states(task: Task, start: int, deadline: float) -> _StateSpace:
    most_states = min(_MOST_STATES, _MOST_STATE_BYTES * 8 // len(task.propositions))
    states = [start]
    numbers = {start: 0}
    goals = []
    owners = array("q")
    choices = array("q")
    targets = array("q")
    chances = array("d")
    costs = array("d")
    for number, state in enumerate(states):  # The list grows as the loop finds new states.
        is_large = len(states) > most_states or len(targets) > _MOST_OUTCOMES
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
                choices.append(len(owners))
                targets.append(numbers[after])
                chances.append(chance)
                costs.append(cost)
            owners.append(number)
    return _StateSpace(
        states=states,
        goals=goals,
        owners=np.asarray(owners),
        choices=np.asarray(choices),
        targets=np.asarray(targets),
        chances=np.asarray(chances),
        costs=np.asarray(costs),
    )


def _iterate(
    space: _StateSpace, values: np.ndarray, costs: np.ndarray, precision: float, deadline: float
) -> None:
    """Lowers `values` in place from upper bounds, so a free loop with no goal stays a dead end."""
    values[space.goals] = 0
    while time.monotonic() < deadline:
        before = values.copy()
        np.minimum.at(values, space.owners, space.expected(costs, values))
        if (before - values).max() < precision:
            return
    raise TooLargeError
