import csv

import gymnasium as gym
import keras
import numpy as np
import pytest
from keras import callbacks

import keras_noisy as kn
from keras_noisy.agents import DQN
from tests.helpers import Counter, assert_same, linear, quick

# Episodes of 15 steps return about 15, 30 and then 0; an epoch has 10 steps.
REWARDS = [0] + [1] * 15 + [2] * 15 + [0] * 99


def run(*watchers, steps=100, **arguments):
    agent = quick(DQN, linear([0, 0]), learning_starts=12, optimizer=keras.optimizers.SGD(1e-3))
    env = Counter(15, reward=REWARDS.__getitem__)
    arguments = {"verbose": 0} | arguments
    return agent, agent.fit(env, steps, steps_per_epoch=10, callbacks=watchers, **arguments).history


def test_an_empty_first_epoch_fools_no_stock_callback(tmp_path):
    weights = []
    agent, history = run(
        callbacks.LambdaCallback(
            on_epoch_end=lambda *_: weights.append(stopper.model.get_weights())
        ),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.ModelCheckpoint(tmp_path / "best.keras", "episode_return", save_best_only=True),
        stopper := callbacks.EarlyStopping("episode_return", patience=3, restore_best_weights=True),
        callbacks.ReduceLROnPlateau("episode_return", factor=0.5, patience=2),
        callbacks.TerminateOnNaN(),
    )
    np.testing.assert_array_equal(
        history["episode_return"], [np.nan, 15, 30, np.nan, 0, 0, np.nan, 0]
    )
    assert np.isnan(history["loss"]).tolist() == [True] + [False] * 7
    with open(tmp_path / "log.csv") as file:
        assert [row["episode_return"] for row in csv.DictReader(file)][1:3] == ["15.0", "30.0"]
    assert keras.saving.load_model(tmp_path / "best.keras").env_steps == 30
    assert_same(agent.get_weights(), weights[2])
    assert (agent.env_steps, agent.updates, len(agent.replay)) == (80, 34, 80)
    assert float(agent.optimizer.learning_rate) == pytest.approx(5e-4)


def test_the_default_optimizer_takes_a_scheduled_rate():
    agent, seen = quick(DQN, linear([0, 0])), []
    watchers = [
        callbacks.LearningRateScheduler(lambda epoch: 0.1 * (epoch == 1)),
        callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(agent.get_weights()[1].sum())),
    ]
    agent.fit(Counter(), 60, steps_per_epoch=20, callbacks=watchers, verbose=0)
    assert 0 == seen[0] != seen[1] == seen[2]


def test_episodes_are_reported_and_can_stop_the_run():
    class Listener(callbacks.Callback):
        seen = []

        def on_episode_end(self, episode, logs):
            self.seen.append((episode, logs))
            self.model.stop_training = episode == 1

    agent, _ = run(Listener())
    assert Listener.seen == [
        (0, {"episode_return": 15, "episode_length": 15, "step": 15}),
        (1, {"episode_return": 30, "episode_length": 15, "step": 30}),
    ]
    assert agent.env_steps == 30


def test_stop_on_return():
    assert run(kn.callbacks.StopOnReturn(20, "episode_return"))[0].env_steps == 30
    validation = Counter(7)
    validation.spec = gym.envs.registration.EnvSpec("Counter-v0", reward_threshold=7)
    _, history = run(kn.callbacks.StopOnReturn(), validation_env=validation)
    assert history["val_episode_return"] == [7]
    with pytest.raises(ValueError, match="pass `validation_env`"):
        run(kn.callbacks.StopOnReturn(1))
    with pytest.raises(ValueError, match="no `reward_threshold`"):
        run(kn.callbacks.StopOnReturn(), validation_env=Counter())


def test_fit_shows_its_progress(capsys):
    run(steps=30, verbose=2)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 and "nan" not in lines[0]
    assert lines[2].startswith("30/30 steps - episode_return: 30 - ")
