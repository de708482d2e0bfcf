import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_noisy as kn
from keras_noisy.agents import DQN
from keras_noisy.saving import _migrate
from tests.helpers import Counter, FileSizeLimit, assert_same, linear, network, quick


@pytest.fixture(scope="module")
def agent():
    agent = quick(hidden_units=4, replay=kn.replay.Prioritized(50))
    agent.run_eagerly = True  # Its few updates take less time than a trace.
    agent.fit(Counter(), 12, verbose=0)
    return agent


def test_load_weights_builds_and_compiles_as_the_file_says(agent, tmp_path):
    agent.save(tmp_path / "agent.keras")
    fresh = DQN()
    fresh.load_weights(tmp_path / "agent.keras")
    assert_same(fresh.get_state(), agent.get_state())
    assert isinstance(fresh.replay, kn.replay.Prioritized) and fresh.steps_per_execution == 4


def test_an_unbuilt_agent_saves_its_settings(tmp_path):
    with pytest.warns(UserWarning, match="not yet been built"):
        DQN(gamma=0.5).save(tmp_path / "agent.keras")
    assert keras.saving.load_model(tmp_path / "agent.keras").gamma == 0.5
    with pytest.raises(ValueError, match="build_for"):
        DQN().save_weights(tmp_path / "agent.weights.h5")


def spoil(kind, agent, path, monkeypatch):
    if kind == "foreign":
        network().save_weights(path)
    elif kind == "other shape":
        other = quick(hidden_units=5)
        other.fit(Counter(), 2, verbose=0)
        other.save_weights(path)
    else:
        with monkeypatch.context() as patch:
            if kind == "newer":
                patch.setattr(_migrate, "FORMAT_VERSION", 99)
            agent.save_weights(path)
        if kind == "truncated":
            path.write_bytes(path.read_bytes()[:-999])
        elif kind == "manifest":
            path.write_bytes(path.read_bytes().replace(b'"env_steps": 12', b'"env_steps": 60'))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("truncated", "truncated or damaged"),
        ("foreign", "not a keras_noisy agent file"),
        ("newer", "format version 99, from a newer keras_noisy"),
        ("other shape", "does not fit.*left as it was"),
        ("manifest", "damaged.*checksum of the manifest"),
    ],
)
def test_a_bad_file_leaves_the_agent_as_it_was(agent, kind, message, tmp_path, monkeypatch):
    path, before = tmp_path / "bad.weights.h5", agent.get_state()
    spoil(kind, agent, path, monkeypatch)
    unbuilt = DQN(hidden_units=4, replay=kn.replay.Prioritized(50))
    for loader in (agent, unbuilt):
        with pytest.raises(ValueError, match=message):
            loader.load_weights(path)
    assert_same(agent.get_state(), before)
    assert (unbuilt.built, unbuilt.compiled, unbuilt.env_steps, unbuilt.weights) == (
        False,
        False,
        0,
        [],
    )
    unbuilt.build_for("CartPole-v1")


def test_a_newer_keras_file_is_refused(agent):
    config = json.loads(json.dumps(agent.get_config())) | {"format_version": 3}
    with pytest.raises(ValueError, match="upgrade keras_noisy"):
        DQN.from_config(config)


def test_without_its_replay_an_agent_warms_up_again(agent, tmp_path):
    agent.save(tmp_path / "small.keras", include_replay=False)
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    assert len(loaded.replay) == 0
    loaded.fit(Counter(), 12, verbose=0)
    assert (loaded.env_steps, loaded.updates) == (24, agent.updates + 2)


@pytest.mark.parametrize("name", ["agent.keras", "agent.weights.h5"])
def test_a_full_disk_leaves_the_last_good_file(name, tmp_path):
    agent = quick(DQN, linear([0, 0]), learning_starts=10**6)
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / name, save_weights_only="h5" in name)
    agent.fit(Counter(), 10, callbacks=[checkpoint], verbose=0)
    good = (tmp_path / name).read_bytes()
    with FileSizeLimit() as limit, pytest.raises(OSError, match="too large"):
        limit.set(len(good) + 2000)
        agent.fit(Counter(), 500, steps_per_epoch=500, callbacks=[checkpoint], verbose=0)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: good}
    agent.fit(Counter(), 5, callbacks=[checkpoint], verbose=0)
    agent.load_weights(tmp_path / name)
    assert agent.env_steps == 515 and np.isfinite(agent.get_weights()[0]).all()


def test_a_refused_file_spares_a_users_network_and_optimizer(tmp_path):
    saved, model = quick(DQN, network(1, 2, keras.layers.Dense(3))), network(1)
    saved.build_for(Counter())
    saved.save_weights(tmp_path / "a.weights.h5")
    before = model.get_weights()
    for loader in (quick(DQN, model, replay=kn.replay.Uniform(9)), quick(hidden_units=4)):
        with pytest.raises(ValueError, match="left as it was"):
            loader.load_weights(tmp_path / "a.weights.h5")
        assert not loader.optimizer.built
    assert_same(model.get_weights(), before)


def test_another_distribution_is_refused(tmp_path):
    saved = DQN(distribution=kn.agents.CategoricalValues(3, 0, 1), hidden_units=4)
    saved.build_for(Counter())
    saved.save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match="saved with.*CategoricalValues"):
        DQN(distribution=kn.agents.QuantileValues(3)).load_weights(tmp_path / "a.weights.h5")


def test_an_adapted_normalization_reaches_every_copy(tmp_path):
    def make():
        layers = [keras.layers.Normalization(), kn.layers.NoisyDense(9, activation=lambda x: x)]
        return keras.Sequential([keras.Input((1,)), *layers, kn.layers.DuelingHead(2)])

    model, x = make(), np.linspace(90, 110, 50, dtype="float32")[:, None]
    model.layers[0].adapt(x)
    agent = DQN(model)
    other = DQN(make())
    for each in (agent, other):
        each.build_for(Counter())
        each.act(x[0])
    agent.save_weights(tmp_path / "a.weights.h5")
    other.load_weights(tmp_path / "a.weights.h5")
    for copy in (
        agent.target_network,
        other.network,
        other.target_network,
        kn.layers.strip_noise(model),
    ):
        np.testing.assert_allclose(copy(x), model(x), atol=1e-5)
    assert [other.act(row) for row in x] == agent.predict(x).argmax(1).tolist()


def test_layers_that_two_networks_share_load_as_one(tmp_path):
    inputs = keras.Input((1,))
    trunk = keras.Sequential([keras.layers.Dense(4)], name="trunk")(inputs)
    agent = kn.agents.PPO(*(keras.Model(inputs, keras.layers.Dense(n)(trunk)) for n in (2, 1)))
    agent.build_for(Counter())
    agent.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert loaded.network.get_layer("trunk") is loaded.value_network.get_layer("trunk")
    assert_same(loaded.get_weights(), agent.get_weights())


def test_a_state_is_a_copy():
    agent = quick(DQN, linear([0, 0]), replay=kn.replay.Uniform(4), learning_starts=99, n_step=1)
    agent.fit(Counter(), 4, verbose=0)
    state = agent.get_state()
    agent.fit(Counter(reward=lambda _: 5), 4, verbose=0)
    agent.set_state(state)
    assert set(agent.replay.sample(9).reward) == {1}


def test_a_failed_export_leaves_the_earlier_one_and_the_users_files(tmp_path):
    def files():
        return {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}

    first, second = DQN(linear([0, 1])), DQN(linear([1, 0]))
    for agent in (first, second):
        agent.build_for(Counter())
    (tmp_path / "notes.txt").write_text("mine")
    first.export(tmp_path)
    before = files()
    with FileSizeLimit() as limit, pytest.raises((OSError, tf.errors.OpError)):
        limit.set(len(before[tmp_path / "saved_model.pb"]) - 100)
        second.export(tmp_path)
    assert files() == before
    second.export(tmp_path)
    assert files().keys() == before.keys()
    assert tf.saved_model.load(tmp_path).serve(np.zeros((1, 1), "float32")) == 0


def test_a_backup_that_is_cut_short_gives_way_to_the_older_one(tmp_path):
    def script(env):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), double_checkpoint=True)
        agent = quick(DQN, linear([0, 0]), learning_starts=99)
        agent.fit(env, 40, steps_per_epoch=10, callbacks=[backup], verbose=0)

    with pytest.raises(ZeroDivisionError):
        script(Counter(reward=lambda step: 1 / (25 - step)))
    os.truncate(tmp_path / "latest.weights.h5", 999)
    script(env := Counter())
    assert env.total == 30
