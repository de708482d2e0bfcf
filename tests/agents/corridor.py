"""A tiny problem of any length, and a network for all lengths."""

import gymnasium as gym
import keras
import numpy as np
from gymnasium import spaces

import keras_noisy as kn


class Corridor(gym.Env):
    """Starts in the middle. Action 0 goes left, 1 right, and 2 is illegal. One end is the goal."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Box(-9, 9, (2,), np.float32)

    def __init__(self, goal=2):
        self.goal, self.closed = goal, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.observe()

    def step(self, action):
        assert action in (0, 1)
        self.place += 2 * action - 1
        observation, info = self.observe()
        return observation, -1.0, abs(self.place) == abs(self.goal), False, info

    def observe(self):
        info = {"action_mask": np.int8([1, 1, 0]), "is_success": self.place == self.goal}
        return np.float32([self.place, self.goal]), info

    def close(self):
        self.closed = True


class PickLargest(gym.Env):
    """One step, with an action for each of `size` numbers."""

    def __init__(self, size):
        self.observation_space = spaces.Box(0, 1, (size, 1), np.float32)
        self.action_space = spaces.Discrete(size)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = self.np_random.random(self.observation_space.shape, np.float32)
        return self.numbers, {}

    def step(self, action):
        return self.numbers, 0.0, True, False, {"is_success": action == self.numbers.argmax()}


def to_goal(observation, info):
    return [2, 1, 0] if observation[1] > 0 else [1, 2, 0]


def corridors():
    return [
        kn.Problem(Corridor(2), to_goal, name="right"),
        kn.Problem(lambda: Corridor(-3), to_goal, name="left"),
    ]


def linear():
    """It starts as the uniform policy."""
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, kernel_initializer="zeros")])


def noisy():
    return keras.Sequential(
        [
            keras.Input((2,)),
            kn.layers.NoisyDense(8, "tanh", seed=1, name="hidden"),
            keras.layers.Dropout(0.2, seed=2),
            keras.layers.Dense(3, kernel_initializer=keras.initializers.GlorotUniform(3)),
        ]
    )


def student(network=None, rate=0.1, **settings):
    """An agent with short epochs, which skips XLA's compile time."""
    defaults = {"rollouts_per_epoch": 10, "batches_per_epoch": 20, "batch_size": 8, "seed": 0}
    agent = kn.agents.Imitation(network or linear(), **defaults | settings)
    agent.compile(keras.optimizers.Adam(rate), steps_per_execution=8, jit_compile=False)
    return agent


def data_of(agent):
    return {entry["name"]: entry for entry in agent.get_state()["replay"]}
