"""Tasks whose one large reward is hard to come across, for learning.py."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np


class Chain(gym.Env):
    """Fifty cells in a row, as in Osband et al. (2016). The agent starts in the second.

    Staying at the left end pays 0.01 a step, and staying at the right end 1. An episode has 59
    steps, so the best return is 11, and the left end gives 0.58. Which action goes right is drawn
    for each cell. The agent sees a 1 for each cell up to its own.
    """

    CELLS = 50
    LENGTH = 59
    observation_space = gym.spaces.Box(0, 1, (CELLS,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, seed: int) -> None:
        self.right = np.random.default_rng(seed).integers(2, size=self.CELLS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 1
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        wanted = self.cell + (1 if action == self.right[self.cell] else -1)
        reward = 0.01 * (wanted < 0) + 1.0 * (wanted == self.CELLS)
        self.cell = min(max(wanted, 0), self.CELLS - 1)
        self.time += 1
        return self._observe(), reward, False, self.time == self.LENGTH, {}

    def _observe(self):
        return np.float32(np.arange(self.CELLS) <= self.cell)


class Corridor(gym.Env):
    """A passage that winds through five rows of 11 cells. Its far end pays 1, and that ends it.

    The agent sees its place in millimetres, from a sensor with some jitter. The shortest way takes
    58 steps, and an episode at most 150.
    """

    ROWS = 9
    COLUMNS = 11
    LENGTH = 150
    MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = (0, 0)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        down, right = self.MOVES[action]
        row = self.cell[0] + down
        column = self.cell[1] + right
        door = self.COLUMNS - 1 if row % 4 == 1 else 0
        is_inside = 0 <= row < self.ROWS and 0 <= column < self.COLUMNS
        if is_inside and (row % 2 == 0 or column == door):
            self.cell = (row, column)
        self.time += 1
        found = self.cell == (self.ROWS - 1, self.COLUMNS - 1)
        return self._observe(), float(found), found, self.time == self.LENGTH, {}

    def _observe(self):
        return np.float32(2000 + 500 * np.array(self.cell) + self.np_random.normal(0, 10, 2))


def noisy_deep_sea(seed: int) -> gym.Env:
    """Deep Sea 14, with a normal draw of deviation 0.1 added to every reward."""
    import keras_noisy as kn

    env = kn.envs.DeepSea(14, mapping_seed=seed)
    return gym.wrappers.TransformReward(env, lambda x: x + env.np_random.normal(0, 0.1))


def minigrid(name: str) -> gym.Env:
    """A MiniGrid task, of which the agent sees the image alone."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0"))


#: Each takes the seed of the run.
RARE_TASKS: dict[str, Callable[[int], gym.Env]] = {
    "Chain": Chain,
    "Corridor": lambda seed: Corridor(),
    "NoisyDeepSea": noisy_deep_sea,
    "DoorKey-5x5": lambda seed: minigrid("DoorKey-5x5"),
    "DoorKey-8x8": lambda seed: minigrid("DoorKey-8x8"),
    "Empty-16x16": lambda seed: minigrid("Empty-16x16"),
    "LavaGapS7": lambda seed: minigrid("LavaGapS7"),
    "DistShift1": lambda seed: minigrid("DistShift1"),
}
