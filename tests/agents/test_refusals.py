"""What cannot work is refused at once, with its cause."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

from keras_noisy.agents import DQN, NAF, PPO, PosteriorDQN, Rainbow
from tests.helpers import Counter, linear

SMALL = spaces.Box(0, 1, (2,))


@pytest.mark.parametrize(
    ("agent", "observations", "actions", "size"),
    [
        (DQN, spaces.Discrete(10**8), spaces.Discrete(2), "25,600,000,000"),
        (DQN, SMALL, spaces.Discrete(10**8), "25,600,016,896"),
        (PPO, SMALL, spaces.Discrete(10**8), "25,600,016,896"),
        (DQN, spaces.Box(0, 255, (1080, 1920, 3), np.uint8), spaces.Discrete(2), "1,592,524,800"),
        (PPO, spaces.Box(0, 1, (100_000,)), spaces.Discrete(2), "1,600,000,000"),
    ],
)
def test_a_size_past_the_limit_is_refused_with_its_bytes(agent, observations, actions, size):
    agent = agent()
    with pytest.raises(ValueError, match=f"would take {size} bytes.*the limit is 1 GB"):
        agent.build_for(observation_space=observations, action_space=actions)
    assert not agent.built


@pytest.mark.parametrize(
    ("agent", "actions"),
    [
        (NAF, spaces.Box(-1, 1, (5000,))),
        (Rainbow, spaces.Discrete(10**6)),
        (PosteriorDQN, spaces.Discrete(10**6)),
    ],
)
def test_a_head_counts_with_all_its_outputs(agent, actions):
    with pytest.raises(ValueError, match="the limit is 1 GB"):
        agent().build_for(observation_space=SMALL, action_space=actions)


def test_no_action_follows_from_outputs_that_are_nan():
    agent = DQN(linear([0, np.nan]))
    agent.build_for(Counter())
    for explore in (False, True):
        with pytest.raises(FloatingPointError, match="there is no action"):
            agent.act([0], explore=explore)
    with pytest.raises(FloatingPointError, match="there is no action"):
        agent.evaluate(Counter(), verbose=0)


def test_errors_name_the_real_cause():
    with pytest.raises(TypeError, match="no `epochs`.*`steps`"):
        DQN().fit("CartPole-v1", epochs=5)
    with pytest.raises(TypeError, match="no `loss`"):
        DQN().compile(loss="mse")
    with pytest.raises(ValueError, match="no file system for 's3://'.*Use a local path"):
        DQN().load_weights("s3://bucket/agent.weights.h5")


def test_a_keras_mask_in_a_recurrent_network_is_refused():
    layers = [keras.layers.Masking(), keras.layers.GRU(2, return_sequences=True)]
    agent = DQN(keras.Sequential([keras.Input((None, 1)), *layers]), sequence_length=2)
    with pytest.raises(ValueError, match="Remove the masking"):
        agent.build_for(Counter())
