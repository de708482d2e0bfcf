"""Recurrent PPO, and `MultiBinary` actions."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.actions._categorical import Categorical
from keras_noisy.agents import PPO
from tests.helpers import Counter


class Cue(gym.Env):
    """Shows a cue, and pays for naming it two steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        asked, self.time = self.time == 2, self.time + 1
        return (
            np.float32([0, self.time == 2]),
            float(asked and action == self.cue),
            asked,
            False,
            {},
        )


class Switches(gym.Env):
    """Pays for each switch that is set as the observation shows."""

    observation_space = action_space = spaces.MultiBinary((2, 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.integers(2, size=(2, 2), dtype=np.int8)
        return self.wanted, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.wanted, float((action == self.wanted).sum()), True, False, {}


@pytest.mark.slow
def test_it_remembers_a_cue():
    agent = PPO(sequence_length=4, rollout_steps=200, batch_size=100, hidden_units=16, seed=0)
    agent.compile(keras.optimizers.Adam(5e-3), jit_compile=False)
    agent.fit(Cue, 3000, num_envs=3, verbose=0)
    assert agent.evaluate(Cue(), 20, verbose=0)["episode_return"] == 1


def test_an_update_sees_the_policy_that_acted(monkeypatch):
    """Rollouts and sequences start in mid-episode, and the noise changes at each step."""
    network = keras.Sequential(
        [
            keras.Input((None, 1)),
            kn.layers.NoisyDense(4, "tanh"),
            layers.LSTM(3, return_sequences=True),
            layers.GRU(3, return_sequences=True),
            kn.layers.NoisyDense(2),
        ]
    )
    value = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    sizes = {"sequence_length": 4, "rollout_steps": 23, "batch_size": 1000, "update_epochs": 1}
    agent = PPO(network, value, exploration=kn.exploration.LayerNoise(), **sizes, seed=0)
    agent.compile(keras.optimizers.SGD(0.0), jit_compile=False)
    acted = []
    sample = Categorical.sample

    def spy(self, outputs, drawn):
        acted.append(keras.ops.softmax(outputs["logits"]).numpy())
        return sample(self, outputs, drawn)

    monkeypatch.setattr(Categorical, "sample", spy)
    for mode in ("NextStep", "SameStep"):
        acted.clear()
        env = gym.vector.SyncVectorEnv([lambda: Counter(500)] * 2, autoreset_mode=mode)
        logs = agent.fit(env, 48, steps_per_epoch=24, verbose=0).history
        entropies = -(np.array(acted) * np.log(acted)).sum(-1)
        assert_allclose(logs["entropy"], entropies.reshape(2, -1).mean(1), rtol=1e-5)
        env = gym.vector.SyncVectorEnv(
            [lambda: Counter(5), lambda: Counter(7)], autoreset_mode=mode
        )
        assert agent.fit(env, 70, verbose=0).history["kl"] == pytest.approx([0], abs=1e-7)


def test_a_recurrent_policy_keeps_to_its_mask_and_exports_its_state():
    agent = PPO(sequence_length=2, rollout_steps=8, update_epochs=1, hidden_units=4, seed=0)
    agent.compile(run_eagerly=True)
    assert agent.fit(Counter(masked=True), 8, verbose=0).history["entropy"] == [0]
    action, state = agent.policy_model()([np.ones((1, 1)), np.int8([[0, 1]]), np.zeros((1, 4))])
    assert (action[0], state.shape) == (1, (1, 4))


@pytest.mark.slow
def test_it_learns_binary_switches():
    agent = PPO(rollout_steps=128, hidden_units=16, seed=0)
    agent.compile(keras.optimizers.Adam(1e-2), jit_compile=False)
    agent.fit(Switches(), 1500, verbose=0)
    wanted = np.int8([[[1, 0], [0, 1]], [[0, 0], [1, 1]]])
    assert agent.act_batch(wanted).tolist() == agent.policy_model()(wanted).numpy().tolist()
    assert agent.act_batch(wanted).tolist() == wanted.tolist()
    chances = 1 / (1 + np.exp(-agent.predict(wanted)))
    assert_allclose(agent.action_probabilities(wanted), chances, atol=1e-5)
