"""The shortcuts that make learning fast change no result beyond rounding."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.learning import _overlap
from keras_noisy.learning._flat import FlatWeights
from tests.helpers import Counter, assert_same, network, quick


def dqn(optimizer, jit, *middle):
    keras.utils.set_random_seed(0)
    model = network(4, 2, keras.layers.Dense(3), *middle)
    model.layers[1].trainable = False
    return quick(kn.agents.DQN, model, optimizer=optimizer(), jit=jit, target_update_interval=3)


@pytest.mark.parametrize(
    ("make", "env", "is_flat"),
    [
        (
            lambda jit: dqn(
                lambda: optimizers.Adam(
                    optimizers.schedules.CosineDecay(0.01, 9), amsgrad=True, global_clipnorm=0.1
                ),
                jit,
            ),
            "CartPole-v1",
            True,
        ),
        (lambda jit: quick(kn.agents.TD3, hidden_units=4, jit=jit), "Pendulum-v1", True),
        (lambda jit: dqn(lambda: optimizers.SGD(0.1, clipnorm=0.01), jit), "CartPole-v1", False),
    ],
)
def test_weights_in_one_vector_learn_as_they_do_apart(make, env, is_flat, monkeypatch):
    loads, load = [], FlatWeights.load
    monkeypatch.setattr(FlatWeights, "load", lambda self: loads.append(load(self)))
    apart, joined = make(False), make(True)
    for agent in (apart, joined):
        agent.fit(env, 30, verbose=0)
    assert bool(loads) == is_flat
    expected, found = ([*x.get_weights(), *x.get_state()["optimizer"][1]] for x in (apart, joined))
    for a, b in zip(expected, found, strict=True):
        assert_allclose(a, b, rtol=2e-3, atol=2e-5)


def test_a_layer_that_writes_its_own_weights_keeps_them_apart():
    class Shrinking(keras.layers.Dense):
        def call(self, inputs, training=False):
            if training:
                self.bias.assign(self.bias / 2)
            return super().call(inputs)

    agent = dqn(optimizers.Adam, True, Shrinking(3))
    agent.build_for("CartPole-v1")
    traces = agent._ready_learner()._traces
    assert FlatWeights.suits(agent._optimizers, written=set())
    assert not FlatWeights.suits(agent._optimizers, traces._written)


def test_our_layer_normalization_is_that_of_keras():
    x, upstream = np.random.default_rng(0).normal(3, 2, (2, 5, 7)).astype(np.float32)
    found = []
    for kind in (keras.layers.LayerNormalization, kn.layers.LayerNormalization):
        layer = kind(
            gamma_initializer=keras.initializers.RandomNormal(1, 1, 0), beta_initializer="ones"
        )
        layer.build(x.shape)

        @tf.function(autograph=False)
        def run(x, layer=layer):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x)
            return y, *tape.gradient(y, [x, *layer.weights], tf.constant(upstream))

        found.append(run(x))
    for stock, own in zip(*found, strict=True):
        assert_allclose(own, stock, rtol=1e-4, atol=1e-5)


def erf():
    return keras.layers.Lambda(tf.math.erf)  # NumPy has none, so the policy runs compiled.


@pytest.mark.parametrize("compiled", [False, True])
def test_an_overlapping_policy_lags_by_one_burst_with_or_without_a_thread(compiled, monkeypatch):
    def run():
        keras.utils.set_random_seed(0)
        seen, threads = [], set()

        class Watch(kn.exploration.Strategy):
            def choose(self, context, actions):
                agent._learner.wait()  # So the burst has surely written its weights.
                seen.append(context.outputs["values"][0, 0])
                threads.update(x.name for x in threading.enumerate())
                return actions * 0

        model = keras.Sequential([keras.Input((1,)), *[erf()] * compiled, keras.layers.Dense(2)])
        replay = kn.replay.Prioritized(12)
        agent = kn.agents.DQN(model, exploration=Watch(), replay=replay, learning_starts=0, seed=0)
        agent.compile(optimizers.SGD(0.1), steps_per_execution=2, jit_compile=False, overlap=True)
        agent.fit(Counter(1), 24, verbose=0)
        assert agent.updates == 12 and "keras_noisy_0" not in [
            x.name for x in threading.enumerate()
        ]
        return agent.get_state(), np.flatnonzero(np.diff(seen)) + 1, "keras_noisy_0" in threads

    state, changes, had_thread = run()
    assert changes.tolist() == [8, 12, 16, 20] and had_thread
    monkeypatch.setattr(_overlap.Overlap, "_submit", lambda _, run: _overlap._run_now(run))
    assert_same(run()[0], state)


def test_a_burst_that_diverges_on_its_thread_is_undone():
    class Blow(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.learning_rate, self.weights = 1e38, self.model.get_weights()

    agent, blow = quick(kn.agents.DQN, network(1), optimizer="sgd", burst=8), Blow()
    with pytest.raises(FloatingPointError, match="That burst of updates was undone"):
        agent.fit(Counter(), 200, steps_per_epoch=100, callbacks=[blow], verbose=0)
    assert_same(agent.get_weights(), blow.weights)
    agent.optimizer.learning_rate = 0.01
    assert np.isfinite(agent.fit(Counter(), 40, verbose=0).history["loss"]).all()
