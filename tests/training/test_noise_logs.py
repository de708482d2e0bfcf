"""The logs that say whether the noise changes actions, against plain counts."""

import gymnasium as gym
import keras
import numpy as np
import pytest

import keras_noisy as kn
from keras_noisy.acting._comparison import gaps_and_shifts
from keras_noisy.actions import actions_for
from keras_noisy.callbacks import NoisyTensorBoard, SigmaLogger
from keras_noisy.exploration import EpsilonGreedy, LayerNoise, ParameterNoise, Strategy
from tests.helpers import Counter, assert_same, events, network, quick, stored

pytestmark = pytest.mark.filterwarnings("ignore:This run made no update")

NOISE_LOGS = ("noise_disagreement", "action_gap", "noise_spread")


class Constant(Counter):
    """Always shows 1, and forbids the last of three actions."""

    action_space = gym.spaces.Discrete(3)

    def observe(self):
        return np.ones(1, np.float32)

    def info(self):
        return {"action_mask": np.int8([1, 1, 0])}


class Spy(Strategy):
    """Keeps the Q-values that each step was chosen from."""

    def __init__(self):
        self.values = []

    def choose(self, context, actions):
        self.values += list(context.outputs["values"])
        return actions


def frozen_agent(*exploration):
    """Its clean Q-values are 1, 0.5 and 9. Only the second layer has noise, in its bias."""
    quiet = kn.layers.NoisyDense(1, sigma0=0, name="quiet")
    loud = kn.layers.NoisyDense(3, name="loud")
    model = keras.Sequential([keras.Input((1,)), quiet, loud])
    loud.set_weights([np.zeros((1, 3)), np.array([1, 0.5, 9]), np.zeros((1, 3)), np.ones(3)])
    return quick(kn.agents.DQN, model, exploration=list(exploration), learning_starts=9999)


def fit(agent, env, steps, **options):
    return agent.fit(env, steps, verbose=0, **options).history


@pytest.mark.parametrize("num_envs", [1, 4])
def test_the_logs_count_the_layers_alone_among_legal_actions(num_envs):
    spy = Spy()
    agent = frozen_agent(LayerNoise(), spy, EpsilonGreedy(1.0))
    logs = fit(agent, Constant, 60, num_envs=num_envs)
    gaps = np.array([values[0] - values[1] for values in spy.values])
    assert 0 < logs["noise_disagreement"][0] == pytest.approx(np.mean(gaps < 0))
    assert logs["action_disagreement"][0] == pytest.approx(np.mean(stored(agent)["action"] != 0))
    assert logs["action_gap"] == pytest.approx([0.5])
    assert logs["noise_spread"] == pytest.approx([np.sqrt(np.mean((gaps - 0.5) ** 2))])


def test_perturbed_weights_do_not_count_as_the_layers_noise():
    class NoiseSpy(Strategy):
        def choose(self, context, actions):
            samples.append(context.noise_layout.unpack(context.noise, np))
            return actions

    samples = []
    agent = frozen_agent(LayerNoise(), ParameterNoise(5.0, adaptation_rate=1), NoiseSpy())
    logs = fit(agent, Constant(), 40)
    values = [kn.layers.call_with_noise(agent.network, np.ones((1, 1)), x)[0] for x in samples]
    assert (
        0 < logs["noise_disagreement"][0] == pytest.approx(np.mean([b > a for a, b, _ in values]))
    )


def test_a_callback_learns_which_layer_causes_it(tmp_path):
    callbacks = [NoisyTensorBoard(tmp_path, write_graph=False), SigmaLogger()]
    agent = frozen_agent(LayerNoise())
    logs = fit(agent, Constant(), 1000, callbacks=callbacks)
    effect = kn.layers.noise_effect(agent.network, np.ones((1, 1)), 4096, 0, action_mask=[1, 1, 0])
    assert logs["layer_disagreement/quiet"] == [0]
    for key in ("noise_disagreement", "layer_disagreement/loud"):
        assert logs[key][0] == pytest.approx(effect["disagreement"], abs=0.12)
    [point] = events(tmp_path).Scalars("overview/4_layer_disagreement/loud")
    assert "overview/4_layer_disagreement/quiet" not in events(tmp_path).Tags()["scalars"]
    assert point.value == logs["layer_disagreement/loud"][0]


@pytest.mark.parametrize("width", [8, 256])
def test_no_noise_is_no_disagreement_beside_a_running_burst(width):
    """Sigma is 0 and stays so. At 256, the policy runs on variables that a burst changes."""
    layers = [kn.layers.NoisyDense(units, "elu", sigma0=0) for units in (width, width, 2)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    for layer in layers:
        layer.kernel_sigma.trainable = False
        layer.bias_sigma.trainable = False
    agent = quick(
        kn.agents.DQN,
        model,
        exploration=[LayerNoise(), EpsilonGreedy(0.5)],
        burst=32,
    )
    logs = fit(agent, "CartPole-v1", 300)
    assert logs["action_disagreement"][0] > 0.1
    assert logs["noise_disagreement"] == [0]
    assert logs["noise_spread"][0] < 1e-4 < logs["action_gap"][0]


def test_noise_that_is_not_used_to_act_changes_nothing():
    logs = fit(frozen_agent(EpsilonGreedy(1.0)), Constant(), 20)
    assert [logs[key] for key in NOISE_LOGS] == [[0], [0.5], [0]]


def test_watching_changes_no_result(tmp_path):
    weights = network(1).get_weights()
    states = []
    for callbacks in ([], [NoisyTensorBoard(tmp_path, write_graph=False), SigmaLogger()]):
        model = network(1)
        model.set_weights(weights)
        agent = quick(kn.agents.DQN, model)
        fit(agent, Counter(), 40, steps_per_epoch=10, callbacks=callbacks)
        states.append([agent.get_weights(), stored(agent), agent.get_state()["random"]])
    assert_same(*states)


def test_each_entry_of_an_action_has_its_own_gap():
    actions = actions_for(gym.spaces.MultiDiscrete([2, 3]))
    clean = {"logits": np.float32([[0, 3, 5, 9, 1], [2, 0, 7, 7, 8]])}
    noisy = {"logits": np.float32([[1, 3, 5, 0, 4], [0, 0, 9, 0, 8]])}
    mask = np.array([[1, 1, 1, 0, 1], [1, 0, 1, 0, 1]], bool)
    gaps, shifts = gaps_and_shifts(clean, noisy, mask, actions)
    assert gaps.tolist() == [3, 4, 1]
    assert shifts.tolist() == [-1, -3, -2]
