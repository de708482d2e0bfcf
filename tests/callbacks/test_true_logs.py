"""The logs hold what was measured, and stock callbacks are not misled by them."""

import csv

import keras
import numpy as np
import pytest
from keras import callbacks
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.agents import DQN
from tests.helpers import Counter, linear, quick


def collect(*watchers, **options):
    agent = quick(DQN, linear([0, 0]), learning_starts=999)
    options = {"steps_per_epoch": 2, "callbacks": watchers, "verbose": 0} | options
    return agent.fit(Counter(5, reward=float), 10, **options).history


def test_an_epoch_with_no_episode_has_no_return_and_costs_no_patience():
    history = collect(callbacks.EarlyStopping("episode_return", patience=1))
    assert_array_equal(history["episode_return"], [np.nan, np.nan, 15, np.nan, 40])


def test_a_best_checkpoint_needs_the_log_that_it_watches(tmp_path):
    (path := tmp_path / "best.keras").write_text("the best so far")
    with pytest.raises(ValueError, match="cannot tell the best epoch by 'val_loss'"):
        collect(callbacks.ModelCheckpoint(path, save_best_only=True))
    assert path.read_text() == "the best so far"


def test_a_best_checkpoint_keeps_the_newest_agent_until_something_is_measured(tmp_path):
    checkpoint = callbacks.ModelCheckpoint(tmp_path / "best.keras", "loss", save_best_only=True)
    assert np.isnan(collect(checkpoint)["loss"]).all()
    assert keras.saving.load_model(tmp_path / "best.keras").env_steps == 10


def test_appended_rows_stay_under_their_names(tmp_path):
    def log(name):
        return callbacks.CSVLogger(tmp_path / name, append=True)

    more = callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update({"=a": 1}))
    collect(more, log("wide.csv"))
    collect(log("wide.csv"))
    with open(tmp_path / "wide.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["2", "4", "6", "8", "10"] * 2
    assert [row["'=a"] for row in rows] == ["1"] * 5 + ["NA"] * 5
    collect(log("narrow.csv"))
    with pytest.raises(ValueError, match="has no columns for"):
        collect(more, log("narrow.csv"))


def test_no_exploration_is_no_disagreement_beside_a_running_burst():
    """The network is so wide that 64 rows run in TensorFlow, on variables that a burst changes."""
    agent = quick(
        hidden_units=(256, 256),
        exploration=kn.exploration.EpsilonGreedy(0.0),
        optimizer=keras.optimizers.Adam(0.01),
        burst=32,
    )
    history = agent.fit("CartPole-v1", 400, verbose=0).history
    assert not all(x.reads_snapshot for x in agent._parts.policy._functions.values())
    assert history["action_disagreement"] == [0]


def test_each_objective_logs_its_own_rate():
    optimizer = kn.agents.DecayingAdam(1e-3, decay_updates=4, floor=0.0)
    agent = kn.agents.SAC(hidden_units=2, learning_starts=8, batch_size=4, seed=0)
    agent.compile(optimizer, run_eagerly=True)
    history = agent.fit("Pendulum-v1", 10, verbose=0).history
    assert agent.updates == 2
    rates = [history[f"{name}learning_rate"][0] for name in ("", "critic_", "actor_")]
    assert_allclose(rates, [0.5e-3, 0.5e-3, 0.75e-3], rtol=1e-5)
