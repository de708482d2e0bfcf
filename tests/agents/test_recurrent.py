import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.agents import DQN
from tests.helpers import Counter, quick, stored


class Recall(gym.Env):
    """Shows a cue, then nothing, and pays for naming the cue at the third step."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        self.time = 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.time += 1
        return (
            np.float32([0]),
            float(self.time == 3 and action == self.cue),
            self.time == 3,
            False,
            {},
        )


def stack(*middle, time=None):
    return keras.Sequential([keras.Input((time, 1)), *middle, kn.layers.DuelingHead(2, noisy=True)])


@pytest.mark.slow
def test_it_learns_to_remember():
    model = stack(layers.GRU(8, return_sequences=True))
    settings = {"sequence_length": 3, "burn_in": 1, "replay": kn.replay.Prioritized(500)}
    agent = quick(DQN, model, optimizer=keras.optimizers.Adam(0.02), burst=16, **settings)
    agent.fit(Recall, 600, num_envs=2, verbose=0)
    assert agent.evaluate(Recall(), 20, verbose=0)["episode_return"] == 1


def test_each_environment_carries_its_own_state_through_random_actions():
    class Spy(kn.exploration.Strategy):
        seen = []

        def choose(self, context, actions):
            self.seen.append(context.outputs["values"].copy())
            return 1 - actions

    rnns = [layers.LSTM(3, return_sequences=True), layers.GRU(2, return_sequences=True)]
    agent = quick(
        DQN, stack(*rnns, time=5), sequence_length=2, exploration=Spy(), learning_starts=99
    )
    env = gym.vector.SyncVectorEnv(
        [lambda: Counter(2), lambda: Counter(3)], autoreset_mode="SameStep"
    )
    agent.fit(env, 12, verbose=0)
    expected = agent.predict(np.arange(3).reshape(1, 3, 1))[0]
    assert_allclose(np.array(Spy.seen)[:, 0], np.tile(expected[:2], (3, 1)), atol=1e-5)
    assert_allclose(np.array(Spy.seen)[:, 1], np.tile(expected, (2, 1)), atol=1e-5)
    assert len(stored(agent)["action"]) == 12
    lines = []
    agent.summary(print_fn=lambda line, **_: lines.append(line))
    assert " Acts with: NumPy" in lines


def test_act_and_the_export_follow_the_sequence():
    agent = DQN(sequence_length=4, hidden_units=8, seed=0)
    agent.build_for(Recall())
    observations = np.random.default_rng(0).normal(size=(30, 1)).astype("float32")
    expected = agent.predict(observations[None])[0].argmax(1)
    model = agent.policy_model()
    for _ in range(2):
        agent.reset_state()
        assert_array_equal([agent.act(observation) for observation in observations], expected)
    state = np.zeros((1, 8), "float32")
    for observation, action in zip(observations, expected, strict=True):
        taken, state = model([observation[None], np.asarray(state)])
        assert taken[0] == action
    assert 0 < expected.mean() < 1


@keras.saving.register_keras_serializable("tests")
class Leaky(layers.Layer):
    """A cell with two states of different widths."""

    state_size = (3, 1)
    output_size = 3

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 3))

    def call(self, inputs, states):
        level = states[0] / 2 + inputs @ self.kernel
        clock = states[1] + 0.1
        return keras.ops.tanh(level * clock), [level, clock]


class Warm(layers.GRUCell):
    def get_initial_state(self, batch_size=None):
        return [keras.ops.ones((batch_size, self.units))]


def rnn(cell):
    return layers.RNN(cell, return_sequences=True)


def every_kind_of_stack():
    """Has two LSTMs, stacked cells, a cell of one's own, and a cell and a layer used twice."""
    inputs = keras.Input((None, 1))
    cell = layers.GRUCell(3)
    twice = layers.SimpleRNN(3, return_sequences=True)
    x = layers.LSTM(2, return_sequences=True)(inputs)
    x = rnn([layers.LSTMCell(3), cell, cell, Leaky()])(x)
    return keras.Model(inputs, kn.layers.DuelingHead(2, noisy=True)(twice(twice(x))))


@pytest.mark.slow
def test_any_stack_of_cells_trains_saves_and_exports(tmp_path):
    agent = quick(DQN, every_kind_of_stack(), sequence_length=2)
    agent.compile(run_eagerly=True)  # The loss is still traced once, before the first update.
    before = agent.network.get_weights()
    agent.fit(Recall(), 10, verbose=0)
    assert not np.array_equal(before[0], agent.network.get_weights()[0])
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras", compile=False)
    observations = np.random.default_rng(0).normal(0, 3, (40, 1)).astype("float32")
    values = agent.predict(observations[None])[0]
    assert_array_equal(loaded.predict(observations[None])[0], values)

    # With the mean gap between the two values taken out, both actions occur.
    gap = values[:, 1] - values[:, 0]
    [*_, bias] = [w for w in loaded.network.weights if w.shape == (2,) and "sigma" not in w.name]
    bias.assign_add([gap.mean(), 0])
    expected = loaded.predict(observations[None])[0].argmax(1)
    assert 0 < expected.mean() < 1
    assert_array_equal([loaded.act(observation) for observation in observations], expected)
    loaded.export(tmp_path / "policy")
    policy = tf.saved_model.load(tmp_path / "policy")
    state = np.zeros((1, 4 + (6 + 3 + 3 + 4) + 2 * 3), "float32")
    for observation, action in zip(observations, expected, strict=True):
        taken, state = policy.serve([observation[None], state])
        assert taken[0] == action


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda: [layers.LSTM(2)], "does not return sequences"),
        (lambda: [layers.Bidirectional(layers.GRU(2, return_sequences=True))], "bidirectional"),
        (lambda: [layers.GRU(2, return_sequences=True, go_backwards=True)], "goes backwards"),
        (lambda: [layers.Dense(2)], "has no RNN layer"),
        (lambda: [rnn(Warm(2))], "state of zeros"),
        (
            lambda: [layers.Conv1D(2, 2, padding="same"), layers.GRU(2, return_sequences=True)],
            "mixes time steps",
        ),
    ],
)
def test_other_forms_are_refused(middle, message):
    with pytest.raises(ValueError, match=message):
        DQN(stack(*middle()), sequence_length=4).build_for(Recall())


def test_a_missing_sequence_length_is_named():
    with pytest.raises(ValueError, match="pass `sequence_length`"):
        DQN(stack(layers.GRU(2, return_sequences=True))).build_for(Recall())


def test_a_network_may_list_its_one_input_and_output():
    inputs = keras.Input((None, 1))
    outputs = keras.layers.Dense(2)(keras.layers.SimpleRNN(2, return_sequences=True)(inputs))
    agent = kn.agents.DQN(keras.Model([inputs], [outputs]), sequence_length=2)
    agent.build_for(Counter())
    assert agent.act(np.ones(1)) == agent.predict(np.ones((1, 1, 1))).argmax()
