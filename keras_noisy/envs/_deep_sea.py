"""The Deep Sea test of exploration."""

from typing import Any

import gymnasium as gym
import numpy as np

from keras_noisy._common import checks


class DeepSea(gym.Env):
    """A grid in which one of `2**size` paths is rewarded, and each step on it has a small cost.

    The agent starts at the top left. Each of `size` steps goes one row down, and one column left
    or right. Right costs `0.01 / size`, and right in the last column pays 1, so the best return
    is 0.99. The observation is the one-hot grid, all zero at the end (Osband et al., 2020).

    Args:
        size: The number of rows and of columns.
        mapping_seed: Fixes, for each cell, which of the two actions goes right.

    Examples:
        >>> kn.envs.DeepSea(3).reset()[0].tolist()
        [[1, 0, 0], [0, 0, 0], [0, 0, 0]]
    """

    def __init__(self, size: int, mapping_seed: int = 0) -> None:
        self.size = checks.integer("size", size)
        self.observation_space = gym.spaces.Box(0, 1, (self.size, self.size), np.uint8)
        self.action_space = gym.spaces.Discrete(2)
        rng = np.random.default_rng(checks.integer("mapping_seed", mapping_seed, 0))
        self._right = rng.integers(2, size=(self.size, self.size))
        self._row = self.size
        self._column = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = 0
        self._column = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._row == self.size:
            raise gym.error.ResetNeeded("Call `reset` to start an episode.")
        last = self.size - 1
        reward = 0.0
        if checks.choice("action", action, (0, 1)) == self._right[self._row, self._column]:
            reward = (self._column == last) - 0.01 / self.size
            self._column = min(self._column + 1, last)
        else:
            self._column = max(self._column - 1, 0)
        self._row += 1
        return self._observe(), reward, self._row == self.size, False, {}

    def _observe(self) -> np.ndarray:
        grid = np.zeros((self.size, self.size), np.uint8)
        if self._row < self.size:
            grid[self._row, self._column] = 1
        return grid
