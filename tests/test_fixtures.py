"""Files of released formats must open, whole, for ever. Never rewrite those of a release.

`tests/fixture_recipes.py` makes them.
"""

import json
import shutil
import sqlite3
import zipfile

import gymnasium as gym
import h5py
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.saving import ByteRows, read_state
from tests import fixture_recipes as recipes
from tests.fixture_recipes import BACKUP, KERAS_WEIGHTS, LOGGED, NEWER_AGENTS, PLAIN
from tests.helpers import ROOT, assert_same

V1, NEWER = ROOT / "tests/fixtures/v1", ROOT / "tests/fixtures/0.2.0"
AGENTS = recipes.AGENTS | NEWER_AGENTS
EXPECTED = {
    name: outputs
    for path in ROOT.glob("tests/fixtures/*/outputs*.json")
    for name, outputs in json.loads(path.read_text()).items()
}


def state_in(path):
    if path.suffix != ".keras":
        return read_state(path, "agent", 1)["state"]
    with zipfile.ZipFile(path) as archive, archive.open("assets/agent.h5") as stream:
        return read_state(stream, "agent", 1)["state"]


def state_of(agent):
    """Returns `get_state()`, with shared frames as the matrix that a file holds."""

    def plain(x):
        return np.array([list(row) for row in x.rows], np.uint8) if isinstance(x, ByteRows) else x

    return keras.tree.map_structure(plain, agent.get_state())


def path_of(name):
    return (NEWER if name in NEWER_AGENTS else V1) / name


def opened(name):
    if name.endswith(".keras"):
        return keras.saving.load_model(path_of(name))
    agent = AGENTS[name].make()
    agent.load_weights(path_of(name))
    return agent


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_opens_whole_and_trains_on(name):
    recipe, agent = AGENTS[name], opened(name)
    assert_allclose(recipe.outputs(agent), EXPECTED[name], atol=1e-4)
    assert_same(state_of(agent), state_in(path_of(name)))
    agent.jit_compile, updates = False, agent.updates
    recipe.fit(agent, 20)
    assert agent.updates > updates > 0
    assert isinstance(agent, kn.agents.Imitation) or agent.env_steps == recipe.steps + 20
    assert not np.allclose(recipe.outputs(agent), EXPECTED[name], rtol=0, atol=1e-6)


def test_an_agent_that_is_built_already_takes_an_old_default_network(tmp_path):
    name = "dqn_default.weights.h5"
    recipe, agent = AGENTS[name], AGENTS[name].make()
    agent.compile()
    agent.build_for(recipe.env)
    keras_file = tmp_path / "network.weights.h5"
    opened(name).network.save_weights(keras_file)
    agent.network.load_weights(keras_file)  # That network rescaled a narrow range.
    assert_allclose(recipe.outputs(agent), EXPECTED[name], atol=1e-4)
    twin = recipe.make()
    twin.build_for(recipe.env)
    twin.set_weights(opened(name).get_weights())
    assert_allclose(recipe.outputs(twin), EXPECTED[name], atol=1e-4)
    agent.load_weights(V1 / name)
    assert_same(state_of(agent), state_in(V1 / name))
    agent.save(tmp_path / "again.keras")
    again = keras.saving.load_model(tmp_path / "again.keras")
    assert_allclose(recipe.outputs(again), EXPECTED[name], atol=1e-4)


def test_an_agent_that_is_built_already_takes_an_old_default_replay():
    name = "naf_default.keras"
    agent = kn.agents.NAF(opened(name).network)
    agent.build_for(AGENTS[name].env)
    assert agent.replay.capacity != opened(name).replay.capacity
    agent.load_weights(V1 / name)
    assert_same(state_of(agent), state_in(V1 / name))


def test_a_default_network_of_the_same_shapes_gives_way_to_the_old_one():
    name = "ppo_gaussian.keras"
    units = {"normalize_observations": False, "normalize_rewards": False}
    agent = kn.agents.PPO(rollout_steps=20, **units, **recipes.SMALL)
    agent.build_for(AGENTS[name].env)
    agent.load_weights(V1 / name)
    assert_allclose(AGENTS[name].outputs(agent), EXPECTED[name], atol=1e-4)


def test_shared_layers_are_still_shared():
    agent = opened("ppo_shared.keras")
    assert agent.network.get_layer("trunk") is agent.value_network.get_layer("trunk")
    assert len(agent.trainable_weights) == 6


def test_stacked_frames_are_stored_once_and_come_back_as_images():
    arrays = keras.tree.flatten(state_in(V1 / "dqn_frames.keras")["replay"])
    assert [x.shape for x in arrays if getattr(x, "dtype", None) == np.uint8] == [(7, 1024)]
    env = recipes.Screen()
    shown = [env.reset()[0].tobytes(), *(env.step(0)[0].tobytes() for _ in range(4))]
    batch = opened("dqn_frames.keras").replay.sample(64)
    assert {image.tobytes() for image in batch.observation} == set(shown)


@pytest.mark.parametrize("name", ["dqn_subclass.keras", "dqn_subclass.weights.h5"])
def test_a_subclass_keeps_its_argument_its_layer_and_its_state(name):
    agent = opened(name)
    assert (type(agent), agent.shaping, agent.fits) == (recipes.ShapedDQN, 0.5, 1)
    kernel = agent.reward_model.kernel.numpy()
    assert kernel.all()  # It starts at zero.
    agent.jit_compile = False
    AGENTS[name].fit(agent, 20)
    assert (agent.reward_model.kernel.numpy() != kernel).all()


def test_weights_that_keras_wrote_open_and_train_on():
    agent = PLAIN.make()
    agent.compile(jit_compile=False)
    agent.build_for(PLAIN.env)
    keras.saving.load_weights(agent, V1 / KERAS_WEIGHTS)
    assert_allclose(PLAIN.outputs(agent), EXPECTED[KERAS_WEIGHTS], atol=1e-4)
    # This file is in Keras's layout, so it has arrays and no state.
    with h5py.File(V1 / KERAS_WEIGHTS) as file:
        names = []
        file.visit(names.append)
        saved = {file[n][()].tobytes() for n in names if isinstance(file[n], h5py.Dataset)}
    own = [v for v in agent.weights + agent.optimizer.variables if v.name != "statistics"]
    assert {v.numpy().tobytes() for v in own} == saved
    iterations = int(agent.optimizer.iterations)
    PLAIN.fit(agent, 40)
    assert int(agent.optimizer.iterations) > iterations > 0


def test_a_backup_is_resumed_and_its_fit_finishes(tmp_path):
    folder, agent, begun = shutil.copytree(V1 / BACKUP, tmp_path / BACKUP), PLAIN.make(), []

    def note(epoch, logs):
        begun.append((epoch, agent.env_steps, PLAIN.outputs(agent), agent.get_state()))

    agent.compile(jit_compile=False)
    recipes.fit_with_backup(agent, folder, keras.callbacks.LambdaCallback(on_epoch_begin=note))
    [(epoch, steps, outputs, state)] = begun
    assert (epoch, steps) == (2, 40)
    assert_allclose(outputs, EXPECTED[BACKUP], atol=1e-4)
    assert_same(state, state_in(V1 / BACKUP / "latest.weights.h5"))
    assert (agent.env_steps, agent.updates) == (60, 20) and not folder.exists()


def test_a_backup_is_resumed_on_an_environment_whose_mask_it_did_not_use(tmp_path):
    class Masked(gym.Wrapper):
        def action_masks(self):
            return np.ones(self.action_space.n)

    folder = shutil.copytree(V1 / BACKUP, tmp_path / BACKUP)
    options = {"callbacks": [keras.callbacks.BackupAndRestore(folder)], "verbose": 0}
    env = Masked(gym.make(PLAIN.env))
    with pytest.raises(ValueError, match="learned without a mask.*mask_key=None"):
        PLAIN.make().fit(env, 60, **options)
    agent = kn.agents.DQN.from_config(PLAIN.make().get_config() | {"mask_key": None})
    agent.compile(jit_compile=False)
    agent.fit(env, 60, steps_per_epoch=20, **options)
    assert (agent.env_steps, agent.updates) == (60, 20)


def test_logged_data_opens_whole_and_trains_an_agent():
    data = kn.Dataset.load(NEWER / LOGGED)
    assert (data.observation_space, data.action_space) == recipes.LOGGED_SPACES
    for name, column in recipes.LOGGED_COLUMNS.items():
        np.testing.assert_equal(getattr(data, name), column)
    agent = kn.agents.DQN(batch_size=2, **recipes.SMALL)
    agent.compile(jit_compile=False)
    agent.fit_offline(data, 3, verbose=0)
    assert agent.updates == 3


def test_a_model_with_every_layer_opens():
    model = keras.saving.load_model(V1 / "layers.keras")
    assert_allclose(recipes.layer_outputs(model), EXPECTED["layers.keras"], atol=1e-4)


def test_sigma_logs_are_read_and_appended_to(tmp_path):
    for name in ("sigma.csv", "sigma.db"):
        shutil.copy(V1 / name, tmp_path)
    logs = [tmp_path / "sigma.csv", f"sqlite:///{tmp_path}/sigma.db"]
    agent = keras.saving.load_model(V1 / "rainbow.keras")
    agent.fit(
        "CartPole-v1", 1, callbacks=[kn.callbacks.SigmaLogger(log) for log in logs], verbose=0
    )
    # That agent's file has no run id, so it begins a curve of its own.
    drawn = kn.plots.sigma(logs[0]).axes[0].lines[0].get_xdata()
    np.testing.assert_equal(drawn, [30, 60, np.nan, 60, 61])
    steps = sqlite3.connect(tmp_path / "sigma.db").execute("SELECT DISTINCT step FROM sigma")
    assert sorted(steps) == [(30,), (60,), (61,)]
