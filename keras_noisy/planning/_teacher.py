"""An optimal teacher for small problems: value iteration over every reachable state."""

import time
import warnings
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_noisy.planning._env import Observation, PlanningEnv

# Whatever the time limit, this keeps the search under about a gigabyte.
_MOST_OUTCOMES = 10_000_000
# Far below the 0.01 within which two actions count as equally good.
_PRECISION = 1e-7


class OptimalTeacher:
    """Gives each action's expected cost to the goal, capped at `dead_end_cost`.

    The first question solves every state that can follow, and later ones are looked up. Once a
    search has run out of time, no other is started, and unsolved states get no answer.
    """

    def __init__(self, env: PlanningEnv, name: str, dead_end_cost: float, seconds: float) -> None:
        self._env, self._task, self._name = env, env._task, name
        self._dead_end_cost, self._seconds = dead_end_cost, seconds
        self._values: dict[int, float] = {}
        self._gave_up = False

    def __call__(self, observation: Observation, info: Any = None) -> np.ndarray | None:
        return self._costs(self._task.from_flags(observation["truth"]))

    def _continuation(
        self, observation: Observation, rng: np.random.Generator
    ) -> Iterator[tuple[Observation, dict[str, Any]]]:
        """Yields the states that follow in one run of the optimal policy, ties broken at random."""
        task = self._task
        state = task.from_flags(observation["truth"])
        while (costs := self._costs(state)) is not None and costs.min() < self._dead_end_cost:
            action = rng.choice(np.flatnonzero(costs <= costs.min() + 1e-5))
            state = task.sample(state, int(action), rng)[1]
            if task.is_goal(state):
                return
            yield self._env._observe(state, task.legal(state)), {}

    def _costs(self, state: int) -> np.ndarray | None:
        if self._task.is_goal(state):
            return None
        if state not in self._values and not self._gave_up:
            try:
                self._values |= self._solve(state, time.monotonic() + self._seconds)
            except TimeoutError as error:
                self._gave_up = True
                warnings.warn(
                    f"The teacher gave up on '{self._name}' {error}. Train on smaller problems: "
                    "this one can still be evaluated.",
                    stacklevel=3,
                )
        if state not in self._values:
            return None
        costs = np.full(len(self._task.actions), self._dead_end_cost)
        for action in self._task.legal(state):
            outcomes = self._task.outcomes(state, action)
            costs[action] = sum(p * (cost + self._values[after]) for p, cost, after in outcomes)
        return np.minimum(costs, self._dead_end_cost)

    def _solve(self, start: int, deadline: float) -> dict[int, float]:
        task, states, numbers = self._task, [start], {start: 0}
        # A choice is a state's action, and an outcome belongs to a choice.
        owners, choices, targets = array("q"), array("q"), array("q")
        chances, costs, goals = array("d"), array("d"), []
        for number, state in enumerate(states):
            self._check(deadline)
            if len(targets) > _MOST_OUTCOMES:
                raise TimeoutError(f"after {_MOST_OUTCOMES:,} transitions")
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
        # From above, so that a loop which never reaches the goal stays a dead end, even if free.
        values = np.full(len(states), self._dead_end_cost)
        values[goals] = 0
        while True:
            self._check(deadline)
            before = values.copy()
            shares = np.asarray(chances) * (np.asarray(costs) + values[np.asarray(targets)])
            np.minimum.at(values, np.asarray(owners), np.bincount(np.asarray(choices), shares))
            if (before - values).max() < _PRECISION:
                return dict(zip(states, values.tolist(), strict=True))

    def _check(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"after teacher_seconds={self._seconds:g}")
