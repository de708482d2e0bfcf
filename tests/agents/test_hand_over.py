"""A network that passes between agents gives the same `Box` actions, or is refused."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from keras_noisy.agents import PPO, SAC, TD3, ActorCritic, Imitation
from tests.helpers import Random, linear

LINE = Random(spaces.Box(-1, 1, (1,)), spaces.Box(0, 4, (1,)))


def built(kind, network=None):
    agent = kind(network, seed=0)
    agent.build_for(LINE)
    return agent


def test_imitation_ppo_and_td3_keep_each_others_actions():
    network = linear([0.9])
    for kind in (Imitation, PPO, TD3):
        assert_allclose(built(kind, network).act([0]), [3.8])


@pytest.mark.parametrize("kind", [Imitation, PPO, TD3])
def test_sac_refuses_the_network_of_another_agent(kind):
    network = built(kind, linear([0.9])).network
    with pytest.raises(ValueError, match=r"Go on with `TD3\(network\)`"):
        built(SAC, network)


def test_sac_refuses_a_default_network_that_was_saved_alone(tmp_path):
    built(Imitation).network.save(tmp_path / "network.keras")
    with pytest.raises(ValueError, match="network of another agent"):
        built(SAC, keras.saving.load_model(tmp_path / "network.keras"))


def test_sacs_own_actor_of_means_needs_its_tanh_in_another_agent():
    actor = linear([0.9])
    action = built(SAC, actor).act([0])
    assert_allclose(action, [2 + 2 * np.tanh(0.9)], rtol=1e-6)
    for kind in (Imitation, PPO, ActorCritic, TD3):
        with pytest.raises(ValueError, match="actor of a SAC"):
            built(kind, actor)
    squashed = keras.Sequential([actor, keras.layers.Activation("tanh")])
    assert_allclose(built(PPO, squashed).act([0]), action, rtol=1e-6)


def test_a_saved_sac_opens_with_what_a_new_one_is_refused_for():
    saved_build = built(SAC, linear([0.9])).get_build_config()
    agent = SAC(built(PPO, linear([0.9])).network, target_entropy=1.0)
    agent.build_from_config(saved_build)
    assert_allclose(agent.act([0]), [2 + 2 * np.tanh(0.9)], rtol=1e-6)
