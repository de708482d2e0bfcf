"""A default network joins the parts of an observation, where they are many."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.networks import _builder
from keras_noisy.runtime._joined_columns import JoinedColumns
from tests.helpers import Random, quick

FILLERS = {f"filler {number}": spaces.Box(-1, 1, (1,)) for number in range(9)}
SPACE = spaces.Dict(
    {
        **FILLERS,
        "all_parts": spaces.Discrete(3, start=5),
        "flags": spaces.MultiBinary(2),
        "time": spaces.Box(1.7e9 - 30, 1.7e9 + 30, (), np.float64),
    }
)


class IsLate(Random):
    """Pays for saying whether the time is past its middle, which float32 cannot tell."""

    def __init__(self):
        super().__init__(SPACE, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.shown, info = super().reset(seed=seed)
        return self.shown, info

    def step(self, action):
        return self.shown, float(action == (self.shown["time"] > 1.7e9)), True, False, {}


@pytest.mark.slow
def test_it_learns_from_one_part_with_a_large_offset_and_loads_again(tmp_path):
    agent = quick(hidden_units=16, batch_size=32, learning_starts=100, burst=32)
    agent.fit(IsLate(), 1500, verbose=0)
    assert len(agent.network.inputs) == 1
    returns = agent.evaluate(IsLate(), 100, seed=0, verbose=0)["returns"]
    assert np.mean(returns) > 0.9
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert loaded.evaluate(IsLate(), 100, seed=0, verbose=0)["returns"] == returns


@pytest.mark.parametrize("owner", ["agent", "network"])
def test_weights_of_a_network_with_an_input_for_each_part_open(owner, tmp_path, monkeypatch):
    path = tmp_path / "apart.weights.h5"
    with monkeypatch.context() as patch:
        patch.setattr(_builder, "_MOST_PARTS_APART", 100)
        apart = kn.agents.DQN(hidden_units=4, learning_starts=100, seed=1)
        apart.build_for(IsLate())
    (apart if owner == "agent" else apart.network).save_weights(path)
    agent = kn.agents.DQN(hidden_units=4, seed=2)
    agent.build_for(IsLate())
    (agent if owner == "agent" else agent.network).load_weights(path)
    batch = gym.vector.utils.batch_space(SPACE, 5).sample()
    assert_allclose(agent.predict(batch), apart.predict(batch))


def test_many_columns_pass_as_one_and_come_back_as_they_were():
    rng = np.random.default_rng(0)
    shapes = [(), (1,), (2, 3)] * 6
    columns = {key: rng.random((2, 4, *shape)) for key, shape in enumerate(shapes)}
    columns |= {"whole": rng.integers(9, size=(2, 4)), "rate": rng.random(2)}
    joiner = JoinedColumns(columns)
    joined = joiner.join(columns)
    assert len(joined) == 3
    apart = joiner.split({key: tf.constant(column[1]) for key, column in joined.items()})
    assert apart.keys() == columns.keys()
    for key, column in columns.items():
        assert_array_equal(apart[key], column[1], strict=True)
