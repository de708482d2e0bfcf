"""An agent stays with its weights. A second logical CPU stands for another device."""

import json
import math

import gymnasium as gym
import keras
import numpy as np
import pytest

import keras_noisy as kn
from keras_noisy.agents import _placement
from keras_noisy.runtime import HOST, _devices, _fast_function, on_arrays
from tests.helpers import run_python

ON_TWO_DEVICES = """
import json, sys, tensorflow as tf
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, numpy as np
import keras_noisy as kn
from tests.agents.test_dqn import batch
from tests.helpers import Counter

def make(optimizer):
    agent = kn.agents.DQN(hidden_units=4, learning_starts=8, batch_size=4, seed=0)
    agent.compile(optimizer, steps_per_execution=8)
    return agent

def train(agent):
    agent.fit(Counter(), 64, verbose=0)

def seen(agent):
    weights = np.concatenate([weight.ravel() for weight in agent.get_weights()])
    devices = sorted({weight.value.device[-5:] for weight in agent.weights})
    count = int(agent.optimizer.iterations)
    return {"weights": weights.tolist(), "devices": devices, "count": count}

results = {}
plain = make(keras.optimizers.Adam(0.01))
train(plain)
plain.save(sys.argv[1])
train(plain)
results["plain"] = seen(plain)

optimizer = keras.optimizers.Adam(0.01)
away = make(optimizer)
with tf.device("CPU:1"):
    train(away)
    results["in a block"] = tf.distribute.OneDeviceStrategy("").extended.worker_devices[0][-5:]
train(away)
results["first fit in a block"] = seen(away)
optimizer.learning_rate = 0.0
before = away.network.get_weights()
away.train_on_batch(batch())
away.apply_gradients(away.compute_gradients(batch()))
results["follows the rate"] = all(map(np.array_equal, before, away.network.get_weights()))

loaded = keras.saving.load_model(sys.argv[1])
with tf.device("CPU:1"):
    train(loaded)
results["later fit in a block"] = seen(loaded)
print(json.dumps(results))
"""


@pytest.mark.slow
def test_training_is_the_same_wherever_the_weights_and_the_calls_are(tmp_path):
    results = json.loads(run_python(ON_TWO_DEVICES, tmp_path / "agent.keras"))
    plain = results["plain"]
    assert plain["count"] == 60 and plain["devices"] == ["CPU:0"]
    assert results["first fit in a block"] == plain | {"devices": ["CPU:1"]}
    assert results["later fit in a block"] == plain
    assert results["follows the rate"]
    assert results["in a block"] == "CPU:1"


VECTOR = gym.spaces.Box(-1, 1, (4,))
SCREEN = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)


@pytest.mark.parametrize(
    ("space", "arguments", "wants_gpu"),
    [
        (VECTOR, {}, False),
        (VECTOR, {"hidden_units": (512, 512)}, True),
        (VECTOR, {"batch_size": 4096}, True),
        (SCREEN, {}, True),
    ],
)
def test_the_shapes_choose_the_device(space, arguments, wants_gpu, monkeypatch):
    asked = []
    monkeypatch.setattr(_placement, "device_for", lambda work: asked.append(work) or HOST)
    agent = kn.agents.DQN(**arguments)
    agent.build_for(observation_space=space, action_space=gym.spaces.Discrete(2))
    assert [work >= _devices._LEAST_WORK_FOR_GPU for work in asked] == [wants_gpu]


def test_a_model_of_unknown_size_goes_where_tensorflow_would_put_it(monkeypatch):
    asked = []
    monkeypatch.setattr(_placement, "device_for", lambda work: asked.append(work) or HOST)
    agent = kn.agents.DQN(keras.Sequential([keras.layers.Dense(2)]))
    agent.build_for(observation_space=VECTOR, action_space=gym.spaces.Discrete(2))
    assert asked == [math.inf]


def test_the_numpy_actor_is_checked_on_the_host(monkeypatch):
    devices = []

    def noting(concrete, device=None):
        devices.append(device)
        return on_arrays(concrete, device)

    monkeypatch.setattr(_fast_function, "on_arrays", noting)
    agent = kn.agents.DQN(hidden_units=2)
    agent.build_for(observation_space=VECTOR, action_space=gym.spaces.Discrete(2))
    agent.act(VECTOR.sample())
    assert devices == [HOST]


def test_a_recurrent_network_may_round_as_its_narrowest_layer_does():
    class Rounding(keras.layers.Layer):
        """Differs with the length of the sequence, as a GPU's kernels for bfloat16 do."""

        def call(self, inputs):
            return inputs + (0.02 if inputs.shape[1] == 1 else 0.0)

    def network(dtype):
        memory = keras.layers.GRU(2, return_sequences=True)
        last = keras.layers.Dense(2, kernel_initializer="identity")
        return keras.Sequential([keras.Input((None, 4)), memory, Rounding(dtype=dtype), last])

    spaces = {"observation_space": VECTOR, "action_space": gym.spaces.Discrete(2)}
    kn.agents.DQN(network("mixed_bfloat16"), sequence_length=2).build_for(**spaces)
    with pytest.raises(ValueError, match="mixes time steps"):
        kn.agents.DQN(network("float32"), sequence_length=2).build_for(**spaces)
