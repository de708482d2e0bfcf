"""An acting network that takes random inputs. The contract has its resuming and its NumPy actor."""

import keras
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from gymnasium.spaces import Box
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from examples.iqn import IQN
from tests.agents.test_export import LITERT, NAMES
from tests.agents.test_policy_gradient import Bandit
from tests.helpers import Random


@pytest.fixture(scope="module")
def threshold():
    """Its first action is worth the one level that it draws, and its second the observation."""
    inputs = keras.Input((1,))
    taus = kn.layers.RandomInput(1, "stratified")(inputs)
    worth = keras.layers.Dense(1, kernel_initializer="ones")(inputs)
    network = keras.Model(inputs, {"taus": taus, "quantiles": ops.stack([taus, worth], 1)})
    agent = IQN(network, exploration=kn.exploration.LayerNoise(), seed=0)
    agent.build_for(Random(Box(0, 1, (1,)), Bandit().action_space))
    return agent


def test_the_inputs_are_random_while_exploring_and_else_their_means(threshold):
    explored = [threshold.act([0.3], explore=True) for _ in range(2000)]
    assert np.mean(explored) == pytest.approx(0.3, abs=0.04)
    assert {threshold.act([0.49]) for _ in range(20)} == {0}
    assert {threshold.act([0.51]) for _ in range(20)} == {1}
    assert_allclose(threshold.predict([[0.25]]), [[0.5, 0.25]])


@pytest.mark.parametrize("format", ["onnx", LITERT])
def test_an_export_uses_the_means(threshold, format, tmp_path):
    path = tmp_path / NAMES[format]
    threshold.export(path, format=format)
    inputs = {"observation": np.float32([[0.49], [0.51]] * 5)}
    if format == "onnx":
        [actions] = onnxruntime.InferenceSession(path).run(None, inputs)
    else:
        [actions] = Interpreter(str(path)).get_signature_runner()(**inputs).values()
    assert_array_equal(actions, [0, 1] * 5)


@pytest.mark.slow
def test_iqn_learns_the_quantiles_of_a_lottery_and_when_to_play_it():
    rng = np.random.default_rng(0)
    env = Bandit(pay=lambda sign, action: action * (200 * sign + rng.uniform(-400, 400)))
    agent = IQN(num_taus=4, hidden_units=32, learning_starts=200, seed=0)
    agent.fit(env, 6000, verbose=0)
    assert (agent.act([-1]), agent.act([1])) == (0, 1)
    quantiles = np.asarray(agent.network(np.float32([[1]]))["quantiles"])[0, 1]
    assert_allclose(quantiles, [-100, 100, 300, 500], atol=80)
