"""An encoder is one class. The one here is defined by the test, and nothing else changes."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

from keras_noisy.agents import DQN
from keras_noisy.networks import Encoder, _encoders
from tests.helpers import Random

SPACE = spaces.Dict(signal=spaces.Box(-1, 1, (20, 2)), speed=spaces.Box(0, 1, (2,)), seed=0)


@pytest.fixture
def signal_encoder(monkeypatch):
    monkeypatch.setattr(_encoders, "_KINDS", list(_encoders._KINDS))

    class SignalEncoder(Encoder):
        @classmethod
        def takes(cls, leaf):
            return len(leaf.space.shape) == 2

        def feature_layers(self):
            start = keras.initializers.HeUniform(next(self.seeds))
            return [
                keras.layers.Conv1D(3, 5, kernel_initializer=start, name=f"filter{self.suffix}"),
                keras.layers.GlobalAveragePooling1D(name=f"pool{self.suffix}"),
            ]


def test_a_new_encoder_reads_its_part_and_is_trained_and_saved(signal_encoder, tmp_path):
    agent = DQN(hidden_units=4, noisy=False, learning_starts=12, batch_size=8, seed=0)
    agent.compile("sgd", steps_per_execution=2, run_eagerly=True)
    agent.build_for(Random(SPACE))
    assert agent.network.get_layer("features").output.shape == (None, 3 + 2)
    before = agent.network.get_layer("filter_signal").get_weights()[0]
    agent.fit(Random(SPACE), 16, verbose=0)
    assert not np.array_equal(agent.network.get_layer("filter_signal").get_weights()[0], before)

    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    observation = SPACE.sample()
    batch = {key: value[None] for key, value in observation.items()}
    assert_array_equal(loaded.predict(batch), agent.predict(batch))
    assert loaded.act(observation) == agent.predict(batch).argmax()
