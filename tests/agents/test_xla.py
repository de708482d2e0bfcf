"""When an agent uses XLA, and when it shares another's compilation."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from numpy.testing import assert_allclose

from keras_noisy.agents import DQN, PPO, Summary
from keras_noisy.runtime import _reuse, on_arrays, op_types, suits_xla, trace, uses_cudnn
from tests.agents.test_dqn import batch, noisy_network
from tests.helpers import Counter, Random, assert_same, quick, run_python, seed_keras

pytestmark = pytest.mark.grappler


def learns_with(agent):
    return Summary(agent).describe()["Learns with"].split(",")[0]


@pytest.mark.parametrize("jit", ["auto", True])
def test_a_layer_that_xla_cannot_run_trains_as_a_graph(jit, recwarn):
    layers = [keras.layers.RandomTranslation(0.1, 0.1), keras.layers.Flatten()]
    inner = keras.Sequential([*layers, keras.layers.Dense(3)])
    agent = quick(DQN, keras.Sequential([keras.Input((4, 4, 1)), inner]), jit=jit)
    agent.fit(Random(spaces.Box(0, 1, (4, 4, 1))), 16, verbose=0)
    assert agent.updates == 4 and learns_with(agent) == "graph"
    assert any("allows no XLA" in str(x.message) for x in recwarn) == (jit is True)


@pytest.mark.parametrize(("kind", "options"), [(DQN, {}), (PPO, {"rollout_steps": 8})])
def test_a_recurrent_agent_keeps_xla_and_needs_no_cudnn_beside_a_gpu(kind, options, monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: ["a GPU"])
    agent = kind(sequence_length=2, hidden_units=2, batch_size=4, **options)
    agent.build_for(Counter())
    assert not agent.network.get_layer("memory").supports_jit
    assert learns_with(agent) == "XLA"
    assert not uses_cudnn(op_types(Summary(agent).graph()))


@pytest.mark.parametrize("jit", ["auto", True])
def test_a_layer_that_is_traced_as_cudnn_trains_as_a_graph(jit, monkeypatch):
    network = keras.Sequential([keras.Input((3, 2)), keras.layers.GRU(2), keras.layers.Dense(3)])
    agent = quick(DQN, network, jit=jit, normalize_observations=False)
    agent.build_for(Random(spaces.Box(0, 1, (3, 2))))
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: ["a GPU"])
    assert Summary(agent).learner().mode() == "graph"


@pytest.mark.slow
def test_op_determinism_turns_xla_off():
    code = """
import tensorflow as tf
from tests.helpers import *
agent = quick(kn.agents.DQN, linear([0, 0]), jit="auto")
agent.build_for(Counter())
agent.summary()
tf.config.experimental.enable_op_determinism()
agent.summary()
"""
    lines = [line for line in run_python(code).splitlines() if "Learns with" in line]
    assert ["XLA" in line for line in lines] == [True, False]


def test_xla_graph_eager_and_split_updates_agree():
    results = []
    for options in ({"jit_compile": True}, {"jit_compile": False}, {"run_eagerly": True}):
        seed_keras()
        agent = DQN(noisy_network(), learning_starts=10, target_update_interval=2, seed=0)
        agent.compile(keras.optimizers.SGD(0.01), steps_per_execution=3, **options)
        agent.fit(Counter(), 24, verbose=0)
        if options.get("jit_compile"):
            agent.train_on_batch(batch())
        else:
            agent.apply_gradients(agent.compute_gradients(batch()))
        results.append(np.concatenate([weight.ravel() for weight in agent.get_weights()]))
    assert_allclose(results[0], results[1], atol=1e-5)
    assert_allclose(results[0], results[2], atol=1e-5)


def test_only_a_cpu_keeps_convolutions_from_an_xla_loop():
    assert suits_xla({"Conv2D"}, in_cpu_loop=False) and not suits_xla({"Conv2D"}, in_cpu_loop=True)


@pytest.mark.slow
def test_a_sweep_compiles_once_and_each_agent_trains_its_own_weights():
    def run(seed, rate):
        seed_keras(seed)
        agent = quick(
            DQN, noisy_network(), optimizer=keras.optimizers.Adam(rate), jit=True, seed=seed
        )
        agent.fit(Counter(), 24, verbose=0)
        return agent

    _reuse._KNOWN.clear()
    first = run(0, 0.1)
    before = first.get_state()
    shared = run(1, 0.01).get_state()
    assert len(_reuse._KNOWN) == 1
    assert_same(first.get_state(), before)
    first = weakref.ref(first)
    gc.collect()
    assert first() is None
    _reuse._KNOWN.clear()
    assert_same(run(1, 0.01).get_state(), shared)


@pytest.mark.parametrize(
    "bodies",
    [
        (lambda x, y: x * 2, lambda x, y: x * 3),
        (lambda x, y: x - y, lambda x, y: y - x),
        (lambda x, y: tf.nn.leaky_relu(-x, 0.1), lambda x, y: tf.nn.leaky_relu(-x, 0.2)),
        (lambda x, y: (x + y, x * y)[0], lambda x, y: (x + y, x * y)[1]),
    ],
)
def test_graphs_that_differ_deep_inside_are_not_shared(bodies):
    x = np.float32(2)
    y = np.float32(5)
    for body in bodies:

        def function(x, y, body=body):
            return tf.cond(x > 0, lambda: tf.function(body)(x, y), lambda: x)

        assert on_arrays(trace(function, [x, y], jit=True))(x, y)[0] == body(x, y)
