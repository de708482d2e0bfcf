"""Tiny tasks that the default agents must learn in a few thousand steps."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose

from keras_noisy.agents import NAF, PPO
from keras_noisy.agents._naf import RelativeCoupling


class Bowl(gym.Env):
    """The best action is (-0.5, 4), whatever the observation."""

    observation_space = Box(-1, 1, (3,))
    action_space = Box(np.float32([-1, 0]), np.float32([1, 5]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.observation, {}

    def step(self, action):
        return self.observation, -np.sum((action - [-0.5, 4]) ** 2), True, False, {}


class Repeat(gym.Env):
    """Pays 1 for an action within 0.5 of the observation."""

    observation_space = Box(-1, 1, (1,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.observation = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.observation, {}

    def step(self, action):
        reward = float(abs(action[0] - self.observation[0]) <= 0.5)
        self.time += 1
        self.observation = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.observation, reward, False, self.time == 100, {}


@pytest.mark.slow
@pytest.mark.parametrize("learning_starts", [20, 200, 500])
def test_naf_finds_the_flatter_entry_after_any_warm_up(learning_starts):
    agent = NAF(learning_starts=learning_starts, seed=0)
    agent.fit(Bowl(), learning_starts + 600, verbose=0)
    assert_allclose(agent.act([0.2, -0.3, 0.5]), [-0.5, 4], atol=0.1)


def test_an_entry_below_the_diagonal_is_relative_to_its_column():
    cholesky = RelativeCoupling(scale=2, gain=0.5)(np.float32([[[3, 0], [7, 5]]]))
    assert_allclose(cholesky, [[[6, 0], [6 * 3.5, 10]]])


@pytest.mark.slow
def test_ppo_learns_to_repeat_its_observation_in_4000_steps():
    agent = PPO(gamma=0.4, seed=0)
    agent.compile(jit_compile=False)
    agent.fit(Repeat(), 4000, verbose=0)
    observations = np.linspace(-1, 1, 101)[:, None]
    assert np.mean(np.abs(agent.act_batch(observations) - observations) <= 0.5) > 0.95


def test_ppos_rollouts_grow_unless_their_length_is_given():
    agent = PPO()
    ends = [0]
    while ends[-1] < 12_000:
        ends.append(ends[-1] + agent.rollout_length(ends[-1]))
    assert np.diff(ends).tolist() == [500] * 8 + [1000] * 4 + [2000] * 2
    assert PPO.from_config(agent.get_config()).rollout_length(0) == 500
    assert PPO(rollout_steps=2000).rollout_length(0) == 2000
    assert PPO(baseline="linear").rollout_length(0) == 2000
    assert PPO(rollout_steps=300, first_rollout_steps=200).rollout_length(10**6) == 300
