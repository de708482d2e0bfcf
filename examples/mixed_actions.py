"""SAC chooses which pump to run, and at what power, in one `Dict` action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import keras_noisy as kn


class Pumps(gym.Env):
    """Meets a demand in litres. The small pump is thrifty, and gives at most 400."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Dict(pump=spaces.Discrete(2), watts=spaces.Box(0, 2000, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.demand = self.np_random.uniform(100, 900, 1).astype(np.float32)
        return self.demand, {}

    def step(self, action):
        [watts] = action["watts"]
        litres = watts / 2 if action["pump"] else min(watts, 400)
        profit = min(litres, self.demand[0]) - 0.2 * watts
        return self.demand, profit, True, False, {}


agent = kn.agents.SAC(seed=0)
agent.fit(Pumps(), steps=6000)
for demand in (200, 800):
    print(demand, agent.act([demand]))
