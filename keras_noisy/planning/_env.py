"""A ground planning problem as a Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from keras_noisy.envs import MASK
from keras_noisy.planning._lifted import readable
from keras_noisy.planning._tables import tables_of
from keras_noisy.planning._task import LEAST_COST, Task
from keras_noisy.planning._wiring import wiring

Observation = dict[str, np.ndarray]

#: Observation keys with heuristics. For each action: whether it is a landmark by itself, whether it
#: is in a landmark with other actions, and how often it has run in this episode.
ALONE, SHARED, COUNTS = "landmark_alone", "landmark_shared", "execution_count"
_CACHED_BYTES = 20_000_000


class PlanningEnv(gym.Env):
    """The reward is minus the cost. An episode ends at the goal, or where no action is legal.

    A dead end costs an extra `dead_end_cost`. An illegal action costs 1 and changes nothing.

    Attributes:
        action_names: Such as `"(move room-a room-b)"`, for each action.
        proposition_names: Likewise, for each entry of the observation's `truth` and `goal`.
    """

    def __init__(
        self, task: Task, dead_end_cost: float, max_episode_steps: int, heuristics: bool
    ) -> None:
        self._task, self._dead_end_cost, self._limit = task, dead_end_cost, max_episode_steps
        self.action_names = [readable(action) for action in task.actions]
        self.proposition_names = [readable(atom) for atom in task.propositions]
        bits, values = task.goal
        goal = task.to_flags(bits & values) - task.to_flags(bits & ~values)
        self._fixed = {"goal": goal, **wiring(task)}
        # Equal bounds mark the constant parts, which a data set then stores only once.
        parts: dict[str, Any] = {
            key: spaces.Box(x, x, dtype=x.dtype.type) for key, x in self._fixed.items()
        }
        parts["truth"] = spaces.MultiBinary((len(task.propositions),))
        parts[MASK] = spaces.MultiBinary((len(task.actions),))
        self._heuristics, self._counts = heuristics, np.zeros(len(task.actions), np.int32)
        if heuristics:
            parts |= dict.fromkeys((ALONE, SHARED), parts[MASK])
            parts[COUNTS] = spaces.Box(0, np.iinfo(np.int32).max, self._counts.shape, np.int32)
            self._tables = tables_of(task, LEAST_COST)
            self._landmarks: dict[int, np.ndarray] = {}
        self.observation_space = spaces.Dict(parts)
        # An ASNet compares these with its own, since two domains may give the same shapes.
        schemas = task.domain.schemas
        vars(self.observation_space)["_digests"] = {x.name: x.digest for x in schemas}
        vars(self.observation_space)["_slots"] = {x.name: tuple(x.slots) for x in schemas}
        self.action_space = spaces.Discrete(len(task.actions))
        self._state, self._steps, self._legal = task.initial, 0, task.legal(task.initial)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps, self._counts = 0, np.zeros_like(self._counts)
        return self._enter(self._task.initial), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self.action_names):
            raise ValueError(f"The action must lie in {self.action_space}. Received: {action!r}")
        task, cost, state = self._task, 1.0, self._state
        if task.is_goal(state):  # The problem was solved from the start.
            cost = 0.0
        elif action in self._legal:
            cost, state = task.sample(state, int(action), self.np_random)
            self._counts[action] += 1
        observation, solved = self._enter(state), task.is_goal(state)
        stuck = not (solved or self._legal)
        self._steps += 1
        reward = 0.0 - cost - stuck * self._dead_end_cost
        out_of_time = self._steps >= self._limit and not (solved or stuck)
        return observation, reward, solved or stuck, out_of_time, {"is_success": solved}

    def _enter(self, state: int) -> Observation:
        self._state, self._legal = state, self._task.legal(state)
        return self._observe(state, self._legal, self._counts)

    def _observe(self, state: int, legal: list[int], counts: np.ndarray) -> Observation:
        mask, truth = np.zeros(len(self.action_names), np.int8), self._task.to_flags(state)
        mask[legal] = 1
        parts = dict(self._fixed)
        if self._heuristics:
            alone, shared = self._landmarks_of(state, truth)
            parts |= {ALONE: alone, SHARED: shared, COUNTS: counts}
        return {MASK: mask, "truth": truth, **{key: part.copy() for key, part in parts.items()}}

    def _counts_in(self, observation: Observation) -> np.ndarray:
        return np.array(observation.get(COUNTS, self._counts))

    def _landmarks_of(self, state: int, truth: np.ndarray) -> np.ndarray:
        if state not in self._landmarks:
            from keras_noisy.planning import _heuristics  # Imported lazily: needs Numba.

            if len(self._landmarks) * (200 + 2 * len(self._counts)) > _CACHED_BYTES:
                self._landmarks.clear()
            scratch = _heuristics.scratch_for(self._tables)
            self._landmarks[state] = _heuristics.lm_cut(self._tables, truth, scratch)[1]
        return self._landmarks[state]
