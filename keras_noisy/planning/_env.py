"""A ground planning problem as a Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from keras_noisy.envs import MASK
from keras_noisy.planning._lifted import Schema, readable
from keras_noisy.planning._tables import tables_of
from keras_noisy.planning._task import LEAST_COST, Task
from keras_noisy.planning._wiring import wiring

Observation = dict[str, np.ndarray]

#: Observation keys with heuristics. For each action: whether it is a landmark by itself, whether it
#: is in a landmark with other actions, and how often it has run in this episode.
ALONE = "landmark_alone"
SHARED = "landmark_shared"
COUNTS = "execution_count"
_CACHED_BYTES = 20_000_000


class ProblemSpace(spaces.Dict):
    """A problem's observation space.

    Attributes:
        schemas: The domain's. An ASNet compares them with its own, since two domains may give the
            same shapes.
    """

    schemas: tuple[Schema, ...] = ()


class PlanningEnv(gym.Env):
    """The reward is minus the cost. An episode ends at the goal, or where no action is legal.

    A dead end costs an extra `dead_end_cost`. An illegal action costs 1 and changes nothing.

    Attributes:
        action_names: Such as `"(move room-a room-b)"`, for each action.
        proposition_names: Likewise, for each entry of the observation's `truth` and `goal`.
        has_heuristics: Whether an observation has landmarks and execution counts.
    """

    def __init__(
        self, task: Task, dead_end_cost: float, max_episode_steps: int, heuristics: bool
    ) -> None:
        self.task = task
        self.max_steps = max_episode_steps
        self.has_heuristics = heuristics
        self.action_names = [readable(action) for action in task.actions]
        self.proposition_names = [readable(atom) for atom in task.propositions]
        self._dead_end_cost = dead_end_cost
        bits, values = task.goal
        goal = task.to_flags(bits & values) - task.to_flags(bits & ~values)
        self._fixed = {"goal": goal, **wiring(task)}
        if heuristics:
            self._tables = tables_of(task, LEAST_COST)
            self._landmarks: dict[int, np.ndarray] = {}
        self.observation_space = self._make_observation_space()
        self.action_space = spaces.Discrete(len(task.actions))

        self._state = task.initial
        self._legal = task.legal(task.initial)
        self._steps = 0
        self._counts = np.zeros(len(task.actions), np.int32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        self._counts = np.zeros_like(self._counts)
        return self._enter(self.task.initial), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self.action_names):
            raise ValueError(f"The action must lie in {self.action_space}. Received: {action!r}")
        state = self._state
        if self.task.is_goal(state):  # The problem was solved from the start.
            cost = 0.0
        elif action in self._legal:
            cost, state = self.task.sample(state, int(action), self.np_random)
            self._counts[action] += 1
        else:
            cost = 1.0
        observation = self._enter(state)
        self._steps += 1

        is_solved = self.task.is_goal(state)
        is_stuck = not is_solved and not self._legal
        reward = 0.0 - cost - is_stuck * self._dead_end_cost
        terminated = is_solved or is_stuck
        truncated = self._steps >= self.max_steps and not terminated
        return observation, reward, terminated, truncated, {"is_success": is_solved}

    def observation_of(self, state: int, legal: list[int], counts: np.ndarray) -> Observation:
        """Returns what the environment would show in any state. It does not move there."""
        truth = self.task.to_flags(state)
        mask = np.zeros(len(self.action_names), np.int8)
        mask[legal] = 1
        parts = dict(self._fixed)
        if self.has_heuristics:
            alone, shared = self._landmarks_of(state, truth)
            parts |= {ALONE: alone, SHARED: shared, COUNTS: counts}
        return {MASK: mask, "truth": truth, **{key: part.copy() for key, part in parts.items()}}

    def counts_in(self, observation: Observation) -> np.ndarray:
        """Returns a copy of how often each action had run at that observation."""
        return np.array(observation.get(COUNTS, self._counts))

    def _make_observation_space(self) -> ProblemSpace:
        actions = len(self.action_names)
        # Equal bounds mark the constant parts, which a data set then stores only once.
        parts: dict[str, spaces.Space] = {
            key: spaces.Box(x, x, dtype=x.dtype.type) for key, x in self._fixed.items()
        }
        parts["truth"] = spaces.MultiBinary((len(self.proposition_names),))
        parts[MASK] = spaces.MultiBinary((actions,))
        if self.has_heuristics:
            parts[ALONE] = parts[MASK]
            parts[SHARED] = parts[MASK]
            parts[COUNTS] = spaces.Box(0, np.iinfo(np.int32).max, (actions,), np.int32)
        space = ProblemSpace(parts)
        space.schemas = tuple(self.task.domain.schemas)
        return space

    def _enter(self, state: int) -> Observation:
        self._state = state
        self._legal = self.task.legal(state)
        return self.observation_of(state, self._legal, self._counts)

    def _landmarks_of(self, state: int, truth: np.ndarray) -> np.ndarray:
        if state not in self._landmarks:
            from keras_noisy.planning import _heuristics  # Imported lazily: needs Numba.

            if len(self._landmarks) * (200 + 2 * len(self._counts)) > _CACHED_BYTES:
                self._landmarks.clear()
            scratch = _heuristics.scratch_for(self._tables)
            _, self._landmarks[state] = _heuristics.lm_cut(self._tables, truth, scratch)
        return self._landmarks[state]
