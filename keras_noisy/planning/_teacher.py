"""The teacher of a planning problem: exact for small problems, heuristic search for large ones."""

from __future__ import annotations

import collections
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_noisy.imitation import PlanningTeacher
from keras_noisy.planning import _exact
from keras_noisy.planning._env import Observation, PlanningEnv
from keras_noisy.planning._tables import tables_of
from keras_noisy.planning._task import LEAST_COST

if TYPE_CHECKING:
    from keras_noisy.planning._lrtdp import Search

# After a query times out, the next gets a quarter of the time, but at least this much.
_LEAST_SECONDS = 0.05
# Label about this many states before thinning out: a failing policy shows its mistakes by then, and
# searching from every state would be slow.
_STATES_AN_EPISODE = 20
# Limits labels per state: with execution counts, each pass through a loop is a new observation.
_VISITS_AN_EPISODE = 2
# Actions are equally good if their costs differ by less than this, in `Task.cost_unit`. A search
# is less precise than value iteration.
_EXACT_TOLERANCE = 1e-5
_SEARCH_TOLERANCE = LEAST_COST / 2
# The share of a cost that rounding in a long sum may change.
_ROUNDING = 1e-12


class Teacher(PlanningTeacher):
    """Gives each action's expected cost to the goal, capped at `dead_end_cost`.

    The first query tries to solve every reachable state, and later queries are look-ups. With too
    many states, each query is a search that reuses earlier results. Equally good actions get
    exactly the same cost. With zero-cost actions, the longer of two equally cheap plans costs a
    little more.
    """

    def __init__(self, env: PlanningEnv, name: str, dead_end_cost: float, seconds: float) -> None:
        self._env = env
        self._task = env.task
        self._name = name
        self._dead_end_cost = dead_end_cost
        self._most_seconds = seconds
        self._seconds = seconds
        self._has_warned = False
        # What value iteration has found, for as long as the problem is small enough for it.
        self._is_small = True
        self._values: dict[int, float] = {}
        self._steps: dict[int, float] = {}
        self._search: Search | None = None
        self._latest_state: int | None = None
        self._latest_costs: np.ndarray | None = None
        self.begin_episode()

    def __call__(self, observation: Observation, info: Any = None) -> np.ndarray | None:
        return self._costs(self._task.from_flags(observation["truth"]))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_search": None}  # Its graph is large, and only a cache.

    def begin_episode(self) -> None:
        self._visits: collections.Counter[int] = collections.Counter()
        self._continued: set[int] = set()

    def selects(self, observation: Observation) -> bool:
        """Whether a state of the learner's own episode is worth a label."""
        state = self._task.from_flags(observation["truth"])
        self._visits[state] += 1
        is_early = self._is_small and not self._env.has_heuristics
        # Label every state at first, then fewer and fewer as the episode goes on.
        count = len(self._visits)
        is_due = is_early or count % (1 + count // _STATES_AN_EPISODE) ** 2 == 0
        return is_due and self._visits[state] <= _VISITS_AN_EPISODE

    def continuation(
        self, observation: Observation, rng: np.random.Generator
    ) -> Iterator[tuple[Observation, dict[str, Any]]]:
        """Yields the next states of one rollout of the teacher's policy, breaking ties randomly."""
        task = self._task
        env = self._env
        state = task.from_flags(observation["truth"])
        counts = env.counts_in(observation)
        if env.has_heuristics and state in self._continued:
            return
        for _ in range(env.max_steps):
            self._continued.add(state)
            costs = self._costs(state)
            if costs is None or costs.min() >= self._dead_end_cost:
                return
            action = rng.choice(np.flatnonzero(costs == costs.min()))
            _, state = task.sample(state, int(action), rng)
            counts[action] += 1
            if task.is_goal(state):
                return
            yield env.observation_of(state, task.legal(state), counts), {}

    def _costs(self, state: int) -> np.ndarray | None:
        """A rollout asks twice about each state: for its label, and for the next action."""
        if state != self._latest_state or self._latest_costs is None:
            self._latest_costs = self._computed_costs(state)
            self._latest_state = state
        return None if self._latest_costs is None else self._latest_costs.copy()

    def _computed_costs(self, state: int) -> np.ndarray | None:
        task = self._task
        cap = self._dead_end_cost
        if task.is_goal(state):
            return None
        outcomes = {action: task.outcomes(state, action) for action in task.legal(state)}
        successors = [after for own in outcomes.values() for _, _, after in own]
        values = self._values_of(state, successors)
        if values is None:
            return None
        costs = np.full(len(task.actions), cap)
        for action, own in outcomes.items():
            costs[action] = sum(p * (cost + values[after]) for p, cost, after in own)
        cheapest = costs.min()
        if cheapest >= cap:
            return np.minimum(costs, cap)
        tolerance = _EXACT_TOLERANCE if state in self._values else _SEARCH_TOLERANCE
        is_tied = costs - cheapest < tolerance * task.cost_unit + _ROUNDING * cheapest
        tied = np.flatnonzero(is_tied & (costs < cap))
        costs[tied] = cheapest
        if state in self._steps:
            choices = [outcomes[action] for action in tied.tolist()]
            steps = np.array([sum(p * self._steps[x] for p, _, x in own) for own in choices])
            # A circle of actions wastes a whole step for each of them, on average.
            is_longer = steps - steps.min() >= 0.5
            costs[tied[is_longer]] += LEAST_COST * task.cost_unit
        return np.minimum(costs, cap)

    def _values_of(self, state: int, successors: list[int]) -> dict[int, float] | None:
        if self._is_small and state not in self._values:
            try:
                deadline = time.monotonic() + self._most_seconds
                values, steps = _exact.solve(self._task, state, self._dead_end_cost, deadline)
                self._values = self._values | values
                self._steps = self._steps | steps
            except _exact.TooLargeError:
                self._is_small = False
        if state in self._values:
            return self._values
        return self._searched(successors)

    def _searched(self, states: list[int]) -> dict[int, float] | None:
        unit = self._task.cost_unit  # The search works in that unit.
        if self._search is None:
            from keras_noisy.planning._lrtdp import Search  # Imported lazily: needs Numba.

            tables = tables_of(self._task, LEAST_COST * unit)
            tables = tables._replace(cost=tables.cost / unit)
            self._search = Search(tables, self._dead_end_cost / unit)
        deadline = time.monotonic() + self._seconds
        try:
            values = {x: self._search.value(self._task.to_flags(x), deadline) for x in states}
        except TimeoutError:
            self._seconds = min(self._most_seconds, max(self._seconds / 4, _LEAST_SECONDS))
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"The teacher gave up on a state of '{self._name}' after "
                    f"teacher_seconds={self._most_seconds:g}, and gives such states no label. "
                    "Smaller problems train faster, and this one can still be evaluated.",
                    stacklevel=5,
                )
            return None
        self._seconds = min(self._most_seconds, 1.25 * self._seconds)
        # A dead end must come back as exactly the cap.
        cap = self._dead_end_cost
        return {x: cap if value >= cap / unit else value * unit for x, value in values.items()}
