import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.agents import DQN
from tests.helpers import Counter, Random, quick, stored

NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (3, 6, 6), np.uint8),
    rest=spaces.Tuple(
        [spaces.Discrete(3, start=2), spaces.MultiBinary((2, 2)), spaces.Box(0, 1, ())]
    ),
    codes=spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]),
)


def eager(network=None, **settings):
    """An agent for two updates, which cost less than tracing one."""
    if network is None:
        settings |= {"hidden_units": 4, "noisy": False}
    agent = DQN(network, learning_starts=20, batch_size=8, seed=0, **settings)
    agent.compile("sgd", steps_per_execution=2, run_eagerly=True)
    return agent


def trains(agent, env):
    history = agent.fit(env, 24, verbose=0).history
    assert np.isfinite(history["loss"]).all() and agent.updates == 2


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint8])
def test_a_box_keeps_its_dtype_in_the_replay(dtype):
    agent = eager()
    trains(agent, Random(spaces.Box(0, 200, (2, 2), dtype)))
    assert stored(agent)["observation_0"].dtype == dtype


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", "Taxi-v4"])
def test_toy_text_needs_no_wrapper(env):
    agent = eager()
    trains(agent, env)
    assert ("action_mask" in stored(agent)) == (env == "Taxi-v4")


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_float32_box_may_emit_float64():
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), np.float64, None)
    trains(eager(), env)


def test_nested_spaces_train_save_and_export(tmp_path):
    agent = quick(hidden_units=4, learning_starts=20, burst=2, normalize_observations=True)
    trains(agent, gym.vector.SyncVectorEnv([lambda: Random(NESTED)] * 2, autoreset_mode="SameStep"))
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    loaded.build_for(Random(NESTED))
    many = gym.vector.utils.batch_space(NESTED, 9).sample()
    many["codes"] = many["codes"].astype(np.int64)
    assert_array_equal(loaded.predict(many), agent.predict(many))
    assert_array_equal(loaded.policy_model()(many), agent.predict(many).argmax(1))


def identity(*inputs):
    flat = [
        keras.ops.cast(keras.layers.Flatten()(x), "float32") for x in keras.tree.flatten(inputs)
    ]
    joined = keras.ops.concatenate(flat, -1)
    return keras.Model(
        inputs[0] if len(inputs) == 1 else inputs,
        keras.layers.Dense(joined.shape[-1], kernel_initializer="identity")(joined),
    )


PAIR = spaces.Dict(b=spaces.Discrete(3, start=5), a=spaces.Box(0, 255, (1,), np.uint8))


@pytest.mark.parametrize(
    ("space", "inputs", "observation", "expected"),
    [
        (PAIR["b"], lambda: [keras.Input((3,))], [6], [0, 1, 0]),
        (PAIR["b"], lambda: [keras.Input((), dtype="int32")], [7], [2]),
        (PAIR["a"], lambda: [keras.Input((1,))], [[255]], [255]),
        (spaces.MultiDiscrete([2, 3]), lambda: [keras.Input((5,))], [[1, 0]], [0, 1, 1, 0, 0]),
        (
            PAIR,
            lambda: [keras.Input((1,), name="a"), keras.Input((1,), dtype="int32", name="b")],
            {"a": [[9]], "b": [6]},
            [9, 1],
        ),
        (
            PAIR,
            lambda: [{"a": keras.Input((1,)), "b": keras.Input((3,))}],
            {"a": [[9]], "b": [6]},
            [9, 0, 1, 0],
        ),
        (spaces.Tuple(PAIR.values()), lambda: [keras.Input((4,))], ([6], [[9]]), [0, 1, 0, 9]),
    ],
)
def test_what_a_users_network_receives(space, inputs, observation, expected):
    agent = DQN(identity(*inputs()))
    agent.build_for(Random(space, spaces.Discrete(len(expected))))
    assert_allclose(agent.predict(observation), [expected])


def test_a_subclassed_network_gets_a_dict_and_the_mask_in_it_is_obeyed():
    class Network(keras.Model):
        def __init__(self, width):
            super().__init__()
            self.stack = [keras.layers.Dense(width), kn.layers.DuelingHead(3, noisy=True)]

        def call(self, observation):
            return self.stack[1](self.stack[0](observation["x"]))

    space = spaces.Dict(x=spaces.Box(-1, 1, (2,)), action_mask=spaces.MultiBinary(3))
    agent = eager(Network(4))

    def playable(observation):
        mask = observation["action_mask"]
        return observation | {"action_mask": mask if mask.any() else 1 - mask}

    trains(agent, gym.wrappers.TransformObservation(Random(space), playable, None))
    rows = stored(agent)
    assert rows["action_mask"][np.arange(24), rows["action"]].all()
    assert agent.act({"x": np.zeros(2), "action_mask": np.array([0, 0, 1])}) == 2
    assert not set(map(id, agent.network.weights)) & set(map(id, agent.target_network.weights))


def test_an_unsupported_space_is_named():
    with pytest.raises(ValueError, match="ObservationWrapper.*Text"):
        DQN().build_for(Random(spaces.Text(3)))


def test_normalisation_follows_training_alone_and_is_saved(tmp_path):
    env = Random(spaces.Box(990, 1010, (2,)))
    agent = quick(hidden_units=8, noisy=False, normalize_observations=True)
    agent.fit(env, 60, verbose=0)
    agent.evaluate(env, verbose=0)
    seen = stored(agent)["observation_0"]
    mean, gain, *_ = agent.get_weights()[len(agent.network.weights)]
    assert_allclose(mean, seen.mean(0), atol=0.3 * seen.std())
    assert_allclose(gain, 1 / seen.std(0), rtol=0.25)
    assert_allclose(agent.predict(seen), agent.network((seen - mean) * gain), atol=1e-4)
    agent.save(tmp_path / "agent.keras")
    assert_array_equal(
        keras.saving.load_model(tmp_path / "agent.keras").predict(seen), agent.predict(seen)
    )


def test_any_key_may_name_a_part():
    keys = ["features", "state", "head", "action", "joint angles", "角度", "速度"]
    space = spaces.Dict(dict.fromkeys(keys, spaces.Box(0, 500, (1,))))
    agent = DQN(hidden_units=4, sequence_length=2)
    agent.build_for(Random(space))
    observation = space.sample()
    batch = {key: value[None] for key, value in observation.items()}
    assert agent.policy_model()([batch, np.zeros((1, 4), "float32")])[0][0] == agent.act(
        observation
    )


def test_what_would_go_wrong_unseen_is_reported():
    agent = DQN(hidden_units=4)
    agent.build_for(Random(spaces.Box(0, 255, (1,), np.uint8)))
    with pytest.raises(ValueError, match="is built for"):
        agent.build_for(Random(spaces.Box(0, 1000, (1,), np.int64)))
    agent = DQN(hidden_units=4)
    agent.build_for(Counter(masked=True))
    with pytest.raises(ValueError, match="illegal actions"):
        agent.act([0])
    with pytest.raises(FloatingPointError, match="not finite"):
        agent.act([np.nan])
