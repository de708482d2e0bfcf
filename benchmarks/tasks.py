"""Small tasks whose best return is known, and any task in other units, for learning.py."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class DelayedCue(gym.Env):
    """Shows a cue, and ten steps later pays 1 for naming it, or -1. Chance returns 0."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)
    DELAY = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        asked, self.time = self.time == self.DELAY, self.time + 1
        reward = (1.0 if action == self.cue else -1.0) * asked
        return np.float32([0, self.time == self.DELAY]), reward, asked, False, {}


class LinearQuadratic(gym.Env):
    """`x' = A x + B u` with four states and three inputs, at a cost of `x.x + u.R u` a step.

    The system is unstable by itself. Its bounds lie far outside what a good controller uses.
    """

    observation_space, action_space = gym.spaces.Box(-10, 10, (4,)), gym.spaces.Box(-2, 2, (3,))
    A = np.array([[1, 0.2, 0, 0], [0, 0.9, 0.2, 0], [0, -0.1, 1.02, 0.1], [0.1, 0, 0, 0.8]])
    B = np.array([[0.5, 0, 0.1], [0, 0.5, 0], [0.1, 0, 0.5], [0.2, 0.2, 0]])
    R = np.array([[0.5, 0.1, 0], [0.1, 0.5, 0.1], [0, 0.1, 0.5]])
    LENGTH = 20

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1, 4), 0
        return self.x.astype(np.float32), {}

    def step(self, action):
        cost = self.x @ self.x + action @ self.R @ action
        self.x, self.time = np.clip(self.A @ self.x + self.B @ action, -10, 10), self.time + 1
        return self.x.astype(np.float32), -cost, False, self.time == self.LENGTH, {}

    def riccati_return(self, episodes: int, seed: int) -> float:
        """Returns the optimal controller's mean return, from the starts of `agent.evaluate`."""
        a, b, p, total = self.A, self.B, np.eye(4), 0.0
        for _ in range(500):
            gain = np.linalg.solve(self.R + b.T @ p @ b, b.T @ p @ a)
            p = np.eye(4) + a.T @ p @ (a - b @ gain)
        for episode in range(episodes):
            self.reset(seed=seed + episode)
            total += sum(self.step(-gain @ self.x)[1] for _ in range(self.LENGTH))
        return total / episodes


class Units(NamedTuple):
    """What rewards are multiplied by, and whether each Box entry `x` becomes `100 x + 500`."""

    reward_factor: float = 1.0
    shifted: bool = False


VARIANTS = {"large": Units(1000.0), "small": Units(0.001), "shifted": Units(shifted=True)}


def in_units(env: gym.Env, units: Units) -> gym.Env:
    if units.reward_factor != 1:
        env = gym.wrappers.TransformReward(env, lambda reward: float(reward) * units.reward_factor)
    if units.shifted:
        space = _shift_space(env.observation_space)
        env = gym.wrappers.TransformObservation(env, lambda x: _shift(space, x), space)
    return env


def _shift_space(space: gym.Space) -> gym.Space:
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict({key: _shift_space(part) for key, part in space.items()})
    if not isinstance(space, gym.spaces.Box):
        return space
    # An integer Box holds its dtype's limits where it is unbounded, and those would overflow.
    low = np.where(space.bounded_below, _shift(space, space.low), space.low)
    high = np.where(space.bounded_above, _shift(space, space.high), space.high)
    shifted = gym.spaces.Box(low, high, dtype=space.dtype)
    shifted.bounded_below, shifted.bounded_above = space.bounded_below, space.bounded_above
    return shifted


def _shift(space: gym.Space, observation: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _shift(part, observation[key]) for key, part in space.items()}
    return observation * 100 + 500 if isinstance(space, gym.spaces.Box) else observation
