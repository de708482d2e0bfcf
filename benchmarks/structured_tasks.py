"""Tasks with mixed actions, with many decisions at once, and with goals."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete


class Plant(gym.Env):
    """Runs one of three machines each hour, at a power in kW, to meet a demand in kWh.

    A small machine is cheap to run and soon at its limit. The prices are in dollars.
    """

    observation_space = Dict(
        demand=Box(0, np.inf, (1,)), price=Box(0, np.inf, (1,)), running=Discrete(3)
    )
    action_space = Dict(machine=Discrete(3), power=Box(0, 900, (1,)))
    HOURS = 24
    LIMITS = np.array([250.0, 500.0, 900.0])
    YIELDS = np.array([0.95, 0.85, 0.7])
    RENTS = np.array([2.0, 10.0, 25.0])
    SALE, START = 0.6, 3.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour = 0
        self.running = 0
        return self._observe(), {}

    def step(self, action):
        profit = self.profit(action["machine"], action["power"][0])
        self.running = int(action["machine"])
        self.hour += 1
        return self._observe(), float(profit), False, self.hour == self.HOURS, {}

    def profit(self, machine, power):
        made = self.YIELDS[machine] * np.minimum(power, self.LIMITS[machine])
        costs = self.price * power + self.RENTS[machine] + self.START * (machine != self.running)
        return self.SALE * np.minimum(made, self.demand) - costs

    def rule(self):
        """Returns the action with the highest profit in this hour."""
        powers = np.minimum(self.demand / self.YIELDS, self.LIMITS)
        machine = int(self.profit(np.arange(3), powers).argmax())
        return {"machine": machine, "power": np.float32([powers[machine]])}

    def _observe(self):
        self.demand = self.np_random.uniform(50, 600)
        self.price = self.np_random.uniform(0.08, 0.25)
        return {
            "demand": np.float32([self.demand]),
            "price": np.float32([self.price]),
            "running": self.running,
        }


class Dials(gym.Env):
    """Shows a reading for each dial, and pays 1 for each that is set to that reading's fifth."""

    def __init__(self, dials=10):
        self.observation_space = Box(0, 100, (dials,))
        self.action_space = MultiDiscrete([5] * dials)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        reward = float(np.sum(1 - np.abs(action - self.rule()) / 2))
        self.time += 1
        return self._observe(), reward, False, self.time == 20, {}

    def rule(self):
        return (self.readings // 20).astype(int)

    def _observe(self):
        self.readings = self.np_random.uniform(0, 100, self.observation_space.shape)
        return self.readings.astype(np.float32)


class BitFlipping(gym.Env):
    """Flips one bit a step, and pays -1 until the bits are the goal's. It allows a step a bit."""

    def __init__(self, bits=12):
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = Dict(dict.fromkeys(keys, MultiBinary(bits)))
        self.action_space = Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype="i1")
        self.goal[0] ^= np.array_equal(self.bits, self.goal)
        return self._observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.time += 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        is_cut = self.time == len(self.bits)
        return self._observe(), reward, reward == 0, is_cut, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)

    def _observe(self):
        return {"observation": self.bits, "achieved_goal": self.bits, "desired_goal": self.goal}


def fetch_reach():
    import gymnasium_robotics

    gym.register_envs(gymnasium_robotics)
    return gym.make("FetchReach-v4")


def rule_return(env, episodes, seed):
    """Returns the mean return of a task's own rule."""
    total = 0.0
    for episode in range(episodes):
        env.reset(seed=seed + episode)
        has_ended = False
        while not has_ended:
            _, reward, terminated, truncated, _ = env.step(env.rule())
            total += reward
            has_ended = terminated or truncated
    return total / episodes
