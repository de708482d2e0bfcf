import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_array_equal

from keras_noisy.agents import DQN, RandomShift
from tests.helpers import Random, assert_same

SPACE = Dict(screen=Box(0, 255, (2, 36, 40), np.uint8), speed=Box(0, 1, (2,)))
RNG = np.random.default_rng(0)
SCREENS = RNG.integers(256, size=(2, 2, 36, 40), dtype=np.uint8)


class Draws:
    """With `pixels=2`, the first image is read from 2 rows up and 1 column to the right."""

    def __init__(self):
        self.values = iter([[[0.0], [0.5]], [[0.7], [0.99]]])

    def uniform(self, shape):
        return tf.constant(next(self.values))


def moved(images):
    padded = np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2)], mode="edge")
    return np.stack([padded[0, :, 0:36, 3:43], padded[1, :, 2:38, 4:44]])


@pytest.mark.parametrize("encoder", ["nature", "patches"])
def test_each_screen_moves_by_its_own_draws_and_a_background_stays(encoder):
    shift = RandomShift(2)
    agent = DQN(encoder=encoder, hidden_units=4, add_ons=[shift])
    agent.build_for(observation_space=SPACE, action_space=Discrete(2))
    background = np.zeros((2, 36, 40))
    if encoder == "patches":
        background = RNG.integers(256, size=(2, 36, 40)).astype(float)
        agent.network.get_layer("standardize_screen").write(background, 1, limit=10, seen=1)
    speed = tf.ones((2, 2))
    changed = shift.augment({"screen": tf.constant(SCREENS), "speed": speed}, Draws())
    assert_array_equal(changed["screen"], moved(SCREENS - background) + background)
    assert changed["speed"] is speed


def test_augment_changes_what_is_learned_and_is_saved(tmp_path):
    weights = {}
    for augment in (False, "auto", True):
        agent = DQN(augment=augment, hidden_units=4, learning_starts=8, batch_size=4, seed=0)
        agent.compile("sgd", run_eagerly=True)
        agent.fit(Random(SPACE), 14, verbose=0)
        weights[augment] = agent.network.get_layer("conv_1_screen").get_weights()
    assert_same(weights["auto"], weights[False])
    assert not np.array_equal(weights[True][0], weights[False][0])
    agent.save_weights(tmp_path / "agent.weights.h5")
    loaded = DQN()
    loaded.load_weights(tmp_path / "agent.weights.h5")
    assert loaded.augment is True


def test_it_is_refused_without_a_screen():
    with pytest.raises(ValueError, match="the observation has none"):
        DQN(augment=True).build_for(Random(Box(0, 9, (7, 7, 3))))
