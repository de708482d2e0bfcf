import gymnasium as gym
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.feeds._minibatches import split


def mlp(outputs, layer=keras.layers.Dense):
    return keras.Sequential([keras.Input((4,)), layer(outputs)])


def rollout(size, reward=None):
    rng = np.random.default_rng(0)
    states, ends = rng.normal(size=(size, 4)), np.ones(size)
    reward = rng.normal(size=size) if reward is None else reward * ends
    return kn.Rollout(states, rng.integers(2, size=size), reward, ends, ends, states)


def test_a_whole_update_matches_a_naive_one():
    """Three full passes of plain gradient descent on a linear softmax, in NumPy."""
    keras.utils.set_random_seed(0)
    agent = kn.agents.PPO(
        mlp(2), mlp(1), rollout_steps=16, update_epochs=3, entropy_coef=0, target_kl=None
    )
    agent.build_for("CartPole-v1")
    agent.compile(keras.optimizers.SGD(1.0), jit_compile=False)
    batch = rollout(10)
    states, taken = np.c_[batch.observation, np.ones(10)], np.eye(2)[batch.action]
    policy, value = (np.vstack(m.get_weights()) for m in (agent.network, agent.value_network))
    advantage = batch.reward - states @ value[:, 0]
    advantage = (advantage - advantage.mean()) / advantage.std()

    def probabilities():
        return np.exp(states @ policy) / np.exp(states @ policy).sum(1, keepdims=True)

    old, stopped = (probabilities() * taken).sum(1), 0
    for _ in range(3):
        ratio = (probabilities() * taken).sum(1) / old
        counts = np.where(advantage > 0, ratio < 1.2, ratio > 0.8)
        stopped += np.sum(~counts)
        slope = (counts * ratio * advantage)[:, None] * (taken - probabilities())
        policy = policy + states.T @ slope / 10
        value = value + states.T @ (batch.reward[:, None] - states @ value) / 10
    agent.train_on_batch(batch)
    assert stopped and agent.updates == 3
    assert_allclose(np.vstack(agent.network.get_weights()), policy, atol=1e-4)
    assert_allclose(np.vstack(agent.value_network.get_weights()), value, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "overshoot", "sizes"),
    [(65, 0, [33, 32]), (70, 7, [35, 35]), (3, 7, [3]), (40, 0, [20, 20])],
)
def test_each_pass_uses_each_step_once(size, overshoot, sizes):
    inputs, most = split(size, 65, overshoot, 64, 2, np.random.default_rng(0))
    real = inputs["weight"] > 0
    assert most == 4 and real.sum(1).tolist() == sizes * 2
    assert_allclose(inputs["weight"].sum(1), 1, rtol=1e-6)
    first, second = inputs["index"][real].reshape(2, size)
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 10 or list(first) != list(second)


def test_equal_advantages_change_nothing_and_target_kl_stops():
    value = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    agent = kn.agents.PPO(
        mlp(2), value, rollout_steps=65, batch_size=64, entropy_coef=0, target_kl=1e-4, seed=0
    )
    agent.build_for("CartPole-v1")
    agent.compile(keras.optimizers.Adam(0.1), jit_compile=False)
    before = agent.network.get_weights()[0]
    agent.train_on_batch(rollout(65, reward=0.1))
    assert_array_equal(agent.network.get_weights()[0], before)
    assert agent.updates == 20 and np.isfinite(value.get_weights()[0]).all()
    agent.train_on_batch(rollout(65))
    assert agent.updates == 22


def test_odd_fits_compile_once_and_the_ratio_starts_at_one():
    """With noise, dropout, a moving normaliser, and a vector env's steps that only reset."""
    layers = [kn.layers.NoisyDense(8), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    agent = kn.agents.PPO(
        keras.Sequential([keras.Input((4,)), *layers]),
        mlp(1),
        rollout_steps=50,
        update_epochs=1,
        normalize_observations=True,
        seed=0,
    )
    env = gym.make_vec("CartPole-v1", 3, "sync")
    for steps in (333, 7, 61):
        logs = agent.fit(env, steps, verbose=0).history
        assert logs["kl"][-1] < 1e-7 and logs["clip_fraction"][-1] == 0
    learner = agent._compilation.learner
    assert len(learner._traces._runners) == 1 and learner.mode() == "xla"
    assert agent._parts.scaling.history.seen == agent.env_steps


def test_the_last_few_steps_of_a_fit_make_a_small_update():
    def change(rollout_steps):
        agent = kn.agents.PPO(hidden_units=4, rollout_steps=rollout_steps, update_epochs=1, seed=0)
        agent.build_for("CartPole-v1")
        agent.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
        before = agent.network.get_weights()[-2]
        agent.fit("CartPole-v1", 5, verbose=0)
        return agent.network.get_weights()[-2] - before

    full = change(5)
    assert np.abs(full).min() > 1e-5
    assert_allclose(change(100), full / 20, rtol=1e-2)


def test_a_noisy_gaussian_resumes_bit_for_bit_after_an_interrupt(tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            raise KeyboardInterrupt

    agent = kn.agents.PPO(hidden_units=4, noisy=True, rollout_steps=32, update_epochs=2, seed=0)
    agent.compile(jit_compile=False)
    with pytest.raises(KeyboardInterrupt):  # It leaves 18 steps of a rollout behind.
        agent.fit("Pendulum-v1", 100, steps_per_epoch=50, callbacks=[Interrupt()], verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    for each in (agent, loaded):
        each.fit("Pendulum-v1", 45, verbose=0)
    assert agent.updates == loaded.updates == 6
    for ours, theirs in zip(agent.get_weights(), loaded.get_weights(), strict=True):
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["clip_range", "update_epochs", "batch_size", "target_kl"])
def test_zero_is_refused(name):
    with pytest.raises(ValueError, match=name):
        kn.agents.PPO(**{name: 0})
