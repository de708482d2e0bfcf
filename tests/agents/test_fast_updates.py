"""The shortcuts that make learning fast change no result beyond rounding."""

import threading
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.agents import Objective
from keras_noisy.learning import _overlap
from keras_noisy.learning._flat import FlatWeights
from tests.agents.test_algorithms import pair
from tests.helpers import Counter, assert_same, linear, quick, seed_keras


def dqn(optimizer, jit, *middle):
    seed_keras()
    frozen = keras.layers.Dense(3, trainable=False)
    model = keras.Sequential([keras.Input((1,)), frozen, *middle, kn.layers.NoisyDense(2)])
    return quick(kn.agents.DQN, model, optimizer=optimizer, jit=jit, target_update_interval=3)


def with_every_feature_of_adam(jit):
    schedule = optimizers.schedules.CosineDecay(0.01, 9)
    return dqn(optimizers.Adam(schedule, amsgrad=True, global_clipnorm=0.1), jit)


def with_a_delayed_objective(jit):
    """As in TD3, the second loss reads what the first has just trained, and a target."""

    def first(batch, step):
        goal = batch.reward + step.target("other", batch.next_observation)[:, 0]
        return (step.online("network", batch.observation)[:, 0] - goal) ** 2

    def second(batch, step):
        goal = step.online("network", batch.observation)[:, 0]
        return (step.online("other", batch.observation)[:, 0] - goal) ** 2

    objectives = Objective("a", first, ["network"]), Objective("b", second, ["other"], every=2)
    return pair(*objectives, optimizer=kn.agents.DecayingAdam(0.1, 20, 0.5), jit=jit)


@pytest.fixture
def flat_loads(monkeypatch):
    """A mock that counts the bursts that were traced with their weights in one vector."""
    counter = mock.Mock(side_effect=FlatWeights.load)
    monkeypatch.setattr(FlatWeights, "load", lambda self: counter(self))
    return counter


@pytest.mark.parametrize("make", [with_every_feature_of_adam, with_a_delayed_objective])
def test_weights_in_one_vector_learn_as_they_do_apart(make, flat_loads):
    values = {}
    for jit in (False, True):
        agent = make(jit)
        agent.fit(Counter(), 30, verbose=0)
        assert flat_loads.called == jit
        values[jit] = [*agent.get_weights(), *agent.get_state()["optimizer"][1]]
    for apart, joined in zip(values[False], values[True], strict=True):
        assert_allclose(apart, joined, rtol=2e-3, atol=2e-5)


class Shrinking(keras.layers.Dense):
    def call(self, inputs, training=False):
        if training:
            self.bias.assign(self.bias / 2)
        return super().call(inputs)


@pytest.mark.parametrize(
    ("clipnorm", "layer", "suits"),
    [(None, keras.layers.Dense, True), (0.01, keras.layers.Dense, False), (None, Shrinking, False)],
)
def test_weights_stay_apart_if_each_is_clipped_or_a_layer_writes_its_own(
    clipnorm, layer, suits, monkeypatch
):
    class DecidedError(Exception):
        """Ends the `fit` before anything is compiled."""

    def stop(*arguments, decide=FlatWeights.suits):
        raise DecidedError(decide(*arguments))

    monkeypatch.setattr(FlatWeights, "suits", stop)
    agent = dqn(optimizers.SGD(0.1, clipnorm=clipnorm), True, layer(3))
    with pytest.raises(DecidedError, match=str(suits)):
        agent.fit(Counter(), 30, verbose=0)


def test_a_fit_traces_each_graph_once_and_no_update_before_one_is_due(monkeypatch):
    traced = mock.Mock(side_effect=tf.function)
    monkeypatch.setattr(tf, "function", traced)
    agent = quick(kn.agents.DQN, linear([0, 0]), learning_starts=20)
    agent.build_for(Counter())
    traced.reset_mock()
    agent.fit(Counter(), 20, verbose=0)
    # The dry run of the loss, the exploring policy, the greedy one, and the snapshot's reader.
    assert traced.call_count == 4
    agent.fit(Counter(), 43, verbose=0)
    assert agent.updates == 21
    assert traced.call_count == 5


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


def lgamma():
    return keras.layers.Lambda(
        lambda x: tf.math.lgamma(x + 1)
    )  # NumPy has none, so the policy runs compiled.


@pytest.mark.parametrize("compiled", [False, True])
def test_an_overlapping_policy_lags_by_one_burst_with_or_without_a_thread(compiled, monkeypatch):
    def run():
        seed_keras()
        seen = []
        threads = set()

        class Watch(kn.exploration.Strategy):
            def choose(self, context, actions):
                agent._compilation.learner.wait()  # So the burst has surely written its weights.
                seen.append(context.outputs["values"][0, 0])
                threads.update(x.name for x in threading.enumerate())
                return actions * 0

        model = keras.Sequential([keras.Input((1,)), *[lgamma()] * compiled, keras.layers.Dense(2)])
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


def test_a_learner_that_is_replaced_within_a_fit_ends_its_thread():
    agent = quick(kn.agents.DQN, linear([0, 0]), burst=8)
    learners = []

    def end_epoch(epoch, logs):
        learners.append(agent._compilation.learner)  # So garbage collection ends no thread.
        assert "keras_noisy_0" in [thread.name for thread in threading.enumerate()]
        agent.compile(steps_per_execution=9)

    replacing = keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)
    agent.fit(Counter(), 160, steps_per_epoch=80, callbacks=[replacing], verbose=0)
    assert learners[0] is not learners[1]
    assert "keras_noisy_0" not in [thread.name for thread in threading.enumerate()]


def test_a_burst_that_diverges_on_its_thread_is_undone():
    class Blow(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.learning_rate = 1e38
            self.weights = self.model.get_weights()

    agent = quick(kn.agents.DQN, linear([0, 0]), optimizer="sgd", burst=8)
    blow = Blow()
    with pytest.raises(FloatingPointError, match="That burst of updates was undone"):
        agent.fit(Counter(), 200, steps_per_epoch=100, callbacks=[blow], verbose=0)
    assert_same(agent.get_weights(), blow.weights)
    agent.optimizer.learning_rate = 0.01
    assert np.isfinite(agent.fit(Counter(), 40, verbose=0).history["loss"]).all()


def test_shrinkage_falls_with_the_rate_and_spares_sigma():
    layer = kn.layers.NoisyDense(2, name="sigma_free")
    layer.build((None, 2))
    before = layer.get_weights()
    optimizer = kn.agents.DecayingAdam(0.1, decay_updates=1, floor=0.5, shrinkage=2.0)
    optimizer = kn.agents.DecayingAdam.from_config(optimizer.get_config())
    for _ in range(2):
        optimizer.apply([tf.zeros_like(weight) for weight in layer.weights], layer.weights)
    for weight, old, share in zip(layer.weights, before, (0.72, 0.72, 1, 1), strict=True):
        np.testing.assert_allclose(weight.numpy(), share * old, rtol=1e-6)
