"""Small tasks whose best return is known, and any task in other units, for learning.py."""

import math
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


def blind_cart_pole() -> gym.Env:
    """CartPole-v1 with its two velocities hidden, which only a memory can recover."""
    env = gym.make("CartPole-v1")
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda x: x[::2], space)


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


class SparseSwingUp(gym.Env):
    """A weak motor turns a hanging pendulum, which pays 1 for each step within 0.3 rad of the top.

    It takes several swings to get there. The three actions are full torque each way, and none.
    """

    observation_space = gym.spaces.Box(np.float32([-1, -1, -8]), np.float32([1, 1, 8]))
    action_space = gym.spaces.Discrete(3)
    LENGTH, TORQUE = 300, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle, self.speed, self.time = math.pi + self.np_random.uniform(-0.1, 0.1), 0.0, 0
        return self._observe(), {}

    def step(self, action):
        push = 15 * math.sin(self.angle) + 3 * self.TORQUE * (int(action) - 1)
        self.speed = min(max(self.speed + 0.05 * push, -8), 8)
        self.angle, self.time = self.angle + 0.05 * self.speed, self.time + 1
        reward = float(math.cos(self.angle) > math.cos(0.3))
        return self._observe(), reward, False, self.time == self.LENGTH, {}

    def _observe(self):
        return np.float32([math.cos(self.angle), math.sin(self.angle), self.speed])


class SparseMaze(gym.Env):
    """Four rooms of 10 x 10 cells. Only the corner opposite the start pays: 1, and that ends it.

    The agent sees its row and column. The shortest way takes 40 steps, and an episode at most 200.
    """

    observation_space, action_space = gym.spaces.Box(0, 20, (2,)), gym.spaces.Discrete(4)
    MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
    LAST, WALL, DOORS, LENGTH = 20, 10, (4, 5, 15, 16), 200

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.time = (0, 0), 0
        return np.float32(self.cell), {}

    def step(self, action):
        cell = tuple(x + move for x, move in zip(self.cell, self.MOVES[action], strict=True))
        blocked = self.WALL in cell and not any(x in self.DOORS for x in cell)
        if not blocked and min(cell) >= 0 and max(cell) <= self.LAST:
            self.cell = cell
        self.time += 1
        found = self.cell == (self.LAST, self.LAST)
        return np.float32(self.cell), float(found), found, self.time == self.LENGTH, {}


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
