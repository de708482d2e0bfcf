"""Test hooks, averaged weights and KerasTuner."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from keras import callbacks, optimizers
from numpy.testing import assert_allclose

import keras_noisy as kn
from examples.ddpg import DDPG
from keras_noisy.agents import DQN
from tests.helpers import Counter, assert_same, linear, quick


class Recorder(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls, self.weights = [], {}
        for name in ("test_begin", "test_batch_begin", "test_batch_end", "test_end", "epoch_end"):
            setattr(self, f"on_{name}", lambda *args, name=name: self.record(name, args[-1]))

    def record(self, name, logs):
        self.calls.append((name, logs.get("episode_return")))
        self.weights.setdefault(name, []).append(self.model.network.get_weights())


def test_validation_and_evaluate_call_the_test_hooks():
    agent, recorder = quick(DQN, linear([0, 0])), Recorder()
    agent.fit(Counter(3), 6, validation_env=Counter(5), callbacks=[recorder], verbose=0)
    hooks = [
        ("test_begin", None),
        ("test_batch_begin", None),
        ("test_batch_end", 5),
        ("test_end", 5),
    ]
    assert recorder.calls == [*hooks, ("epoch_end", 3)]
    agent.evaluate(Counter(5), callbacks=[recorder := Recorder()], verbose=0)
    assert recorder.calls == hooks


def averaging(wrapped):
    optimizer = optimizers.SGD(0.01, use_ema=True, ema_momentum=0.9)
    return optimizers.LossScaleOptimizer(optimizer, 4.0) if wrapped else optimizer


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_fit_ends_on_the_average(wrapped):
    agent, steps = quick(DQN, linear([1, 1]), optimizer=averaging(wrapped), burst=1), []

    def keep(*_):
        if agent.updates > len(steps):
            steps.append(agent.network.get_weights()[1])

    agent.fit(
        Counter(), 20, callbacks=[callbacks.LambdaCallback(on_train_batch_end=keep)], verbose=0
    )
    average = steps[0]
    for bias in steps[1:]:
        average = 0.9 * average + 0.1 * bias
    assert not np.allclose(average, steps[-1], 1e-3)
    assert_allclose(agent.network.get_weights()[1], average, 1e-5)


@functools.cache
def rewindable(kind):
    """Returns one agent of that class for all tests, and a function that trains it from scratch."""
    if kind is DQN:
        agent = quick(DQN, linear([1, 1]), optimizer=averaging(wrapped=True))
        make_env = Counter
    else:
        agent = quick(DDPG, hidden_units=2, optimizer=averaging(wrapped=False))
        make_env = functools.partial(gym.make, "Pendulum-v1", max_episode_steps=3)
    agent.build_for(make_env())
    start = agent.get_state()

    def train(*watchers):
        agent.set_state(start)
        options = {"steps_per_epoch": 8, "validation_env": make_env(), "validation_episodes": 1}
        agent.fit(make_env(), 24, callbacks=watchers, verbose=0, **options)
        return agent.get_weights()

    return agent, train


@pytest.mark.parametrize(("kind", "on_epoch"), [(DQN, False), (DQN, True), (DDPG, False)])
def test_validation_and_the_best_checkpoint_use_the_average(kind, on_epoch, tmp_path):
    agent, train = rewindable(kind)
    best = callbacks.ModelCheckpoint(
        tmp_path / "{epoch}.weights.h5",
        "val_step",
        save_best_only=True,
        save_weights_only=True,
        mode="max",
    )
    rising = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(val_step=epoch))
    backup = callbacks.BackupAndRestore(str(tmp_path / "backup"), delete_checkpoint=False)
    swapped = Recorder()
    plain = Recorder()
    unswapped_weights = train(plain)
    weights = train(callbacks.SwapEMAWeights(on_epoch), swapped, rising, best, backup)
    assert_same(weights, unswapped_weights)
    average = agent.network.get_weights()
    assert_same(swapped.weights["test_batch_end"][-1], average)
    assert_same(swapped.weights["test_batch_end"][0], plain.weights["test_batch_end"][0])
    raw = plain.weights["epoch_end"][-1]
    assert any((a != b).any() for a, b in zip(raw, average, strict=True))
    assert_same(swapped.weights["epoch_end"][-1], average if on_epoch else raw)
    for name, expected in (("3.weights.h5", average), ("backup/latest.weights.h5", raw)):
        agent.load_weights(tmp_path / name)
        assert_same(agent.network.get_weights(), expected)


def test_swapping_needs_an_average():
    with pytest.raises(ValueError, match="use_ema=True"):
        quick(DQN, linear([0, 0])).fit(Counter(), 9, callbacks=[callbacks.SwapEMAWeights()])


@pytest.mark.filterwarnings("ignore:(currentThread|getName).. is deprecated")
def test_keras_tuner_drives_an_agent(tmp_path):
    tuning = pytest.importorskip("keras_tuner")

    def build(hp):
        rate = hp.Choice("rate", [0.0, 0.3])
        return quick(DQN, linear([0.01, 0]), optimizer=optimizers.SGD(rate), gamma=0.0)

    class Bandit(Counter):
        def step(self, action):
            return np.zeros(1, "float32"), float(action), True, False, {}

    objective = tuning.Objective("val_episode_return", "max")
    tuner = tuning.GridSearch(build, objective, directory=tmp_path, max_consecutive_failed_trials=1)
    loggers = [
        kn.callbacks.NoisyTensorBoard(tmp_path / "logs", write_graph=False),
        kn.callbacks.SigmaLogger(f"sqlite:///{tmp_path}/sigma.db"),
    ]
    with pytest.warns(UserWarning, match="no noisy layer"):
        tuner.search(Bandit(), 40, validation_env=Bandit(), callbacks=loggers, verbose=0)
    assert tuner.get_best_hyperparameters()[0]["rate"] == 0.3 and (tmp_path / "logs/run_2").is_dir()
    assert tuner.get_best_models()[0].evaluate(Bandit(), verbose=0)["episode_return"] == 1


def test_weights_that_are_set_outlast_an_older_average():
    agent = quick(DQN, linear([1, 1]), optimizer=averaging(wrapped=True))
    agent.fit(Counter(), 20, verbose=0)
    agent.set_weights(chosen := [np.full_like(x, 7) for x in agent.get_weights()])
    agent.optimizer.learning_rate = 0.0
    agent.fit(Counter(), 2, verbose=0)
    assert agent.updates == 7
    assert_allclose(agent.get_weights()[1], chosen[1], 1e-6)
