"""DQN learns to reach any pattern of twelve switches, from a reward that chance seldom finds."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import keras_noisy as kn


class Switches(gym.Env):
    """Its keys and its `compute_reward` make it a goal environment, which gets hindsight replay."""

    observation_space = spaces.Dict(
        achieved_goal=spaces.MultiBinary(12), desired_goal=spaces.MultiBinary(12)
    )
    action_space = spaces.Discrete(12)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.switches, self.goal = self.np_random.integers(2, size=(2, 12), dtype=np.int8)
        return self.observe(), {}

    def step(self, action):
        self.switches[action] ^= 1
        reward = self.compute_reward(self.switches, self.goal, {})
        return self.observe(), reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)

    def observe(self):
        return {"achieved_goal": self.switches, "desired_goal": self.goal}


env = gym.wrappers.TimeLimit(Switches(), 12)
agent = kn.agents.DQN(seed=0)
agent.fit(env, steps=20_000)
print(agent.evaluate(env, episodes=100)["success_rate"])
