import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.agents import NAF
from tests.helpers import Random, network, quick, stored


class Aim(gym.Env):
    """The best action is (12 + x, -x): one range is far from zero, and the other is around it."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(np.float32([10, -2]), np.float32([14, 2]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.x, -np.sum((action - [12 + self.x[0], -self.x[0]]) ** 2), True, False, {}


@pytest.mark.slow
def test_it_learns_within_any_bounds():
    agent = quick(
        NAF, optimizer=keras.optimizers.Adam(5e-3), burst=32, batch_size=32, hidden_units=32
    )
    agent.fit(Aim(), 1200, verbose=0)
    assert_allclose(agent.act([0.5]), [12.5, -0.5], atol=0.2)
    assert_allclose(agent.policy_model()(np.float32([[0.5]]))[0], agent.act([0.5]), atol=1e-5)
    assert np.abs(stored(agent)["action"]).max() == 1


def test_the_loss_by_hand_with_a_regularizer():
    head = kn.layers.NAFHead(1, kernel_regularizer=keras.regularizers.L1(1.0))
    inputs = keras.Input((1,))
    agent = quick(NAF, keras.Model(inputs, head(inputs)), huber_delta=None)
    agent.build_for(Random(Aim.observation_space, spaces.Box(0, 4, (1, 1))))
    for layer, kernel, bias in ((head.value, 2, 1), (head.mu, 0, 0), (head.cholesky, 0, np.log(2))):
        layer.set_weights([np.full((1, 1), kernel), np.full(1, bias)])
    agent.compile(run_eagerly=True)
    agent.update_target(1)
    # The action 3 is 0.5 to the network, so Q = 1 - (2 * 0.5)**2 / 2. The target is 7 + 3 / 2.
    batch = kn.Transition([[0]], [[[3]]], [7], [0.5], [[1]])
    assert agent.train_on_batch(batch)["loss"] == pytest.approx((8.5 - 0.5) ** 2 / 2 + 2)
    assert agent.act([0]).shape == (1, 1)


def test_the_target_is_averaged_over_noise_and_the_curvature_has_a_floor():
    head = kn.layers.NAFHead(1, min_diagonal=2)
    inputs = keras.Input((1,))
    agent = quick(NAF, keras.Model(inputs, head(inputs)), huber_delta=None, target_noise=0.5)
    agent.build_for(Random(Aim.observation_space, spaces.Box(-1, 1, (1,))))
    for layer, bias in ((head.value, 0), (head.mu, 0), (head.cholesky, np.log(2))):
        layer.set_weights([np.zeros((1, 1)), np.full(1, bias)])
    agent.compile(run_eagerly=True)
    agent.update_target(1)
    # The factor is 2 + 2, so the noise costs (4 * 0.5)**2 / 2.
    batch = kn.Transition([[0]], [[0]], [7], [1], [[1]])
    assert agent.train_on_batch(batch)["loss"] == pytest.approx((7 - 2) ** 2 / 2)


def test_a_network_without_the_head_is_refused():
    with pytest.raises(ValueError, match=r"end it in `kn.layers.NAFHead\(1\)`"):
        NAF(network(3)).build_for("Pendulum-v1")
