"""Files of released formats must open, whole, for ever. Never rewrite those of a release.

`tests/fixture_recipes.py` makes them.
"""

import shutil
import sqlite3

import gymnasium as gym
import h5py
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_noisy as kn
from examples.pddl.generators import load
from keras_noisy.saving import ByteRows, read_agent
from tests import fixture_recipes as recipes
from tests.fixture_recipes import AGENTS, BACKUP, KERAS_WEIGHTS, PLAIN
from tests.helpers import ROOT, assert_same

FIXTURES = ROOT / "tests/fixtures"
RELEASES = ["v1", "0.2.0", "0.3.0"]


def recorded(name, what="outputs"):
    path = FIXTURES / name
    return recipes.recorded(path.parent, what)[path.name]


def assert_as_recorded(values, name, what="outputs"):
    """Processors sum a product in different orders, so the last digits of a float32 may differ."""
    assert_allclose(values, recorded(name, what), rtol=1e-5, atol=1e-4)


def opened(name):
    return recipes.open_agent(FIXTURES / name)


def migrated_state(name):
    return read_agent(FIXTURES / name)["state"]


def is_format_1(name):
    return name.startswith(("v1/", "0.2.0/"))


def assert_has_state_of(name, state):
    """Compares what `get_state()` gave with a file, in which shared frames are one matrix."""

    def plain(x):
        if isinstance(x, ByteRows):
            return np.array([list(x.decode(row)) for row in x.rows], np.uint8)
        return x

    if is_format_1(name):  # It has no history of the statistics, which starts from nothing.
        state = {key: value for key, value in state.items() if key not in ("scaling", "history")}
    assert_same(keras.tree.map_structure(plain, state), migrated_state(name))


def assert_predicts_as(agent, name, recipe=None):
    assert_as_recorded((recipe or AGENTS[name]).outputs(agent), name)


def trace_nothing(agent):
    """One eager update takes a fraction of the time of a trace."""
    agent.jit_compile = False
    agent.run_eagerly = True


def plain_agent():
    agent = PLAIN.make()
    agent.compile(jit_compile=False, run_eagerly=True)
    return agent


def test_every_fixture_has_a_recipe_and_every_recipe_a_fixture():
    beside_others = {"sigma.csv", "sigma.db", "imitation_data.h5"}
    of_planning = {"v1/asnet.keras", "v1/gripper_data.h5"}
    found = {
        f"{path.parent.name}/{path.name}"
        for path in FIXTURES.glob("*/*")
        if path.suffix != ".json" and path.name not in beside_others
    }
    known = {f"{x}/{name}" for x in RELEASES for name in recipes.writers_for(FIXTURES / x)}
    assert found == known | of_planning


def check_shared_layers(agent):
    assert agent.network.get_layer("trunk") is agent.value_network.get_layer("trunk")
    assert len(agent.trainable_weights) == 6


def check_frames(agent):
    """Stacked frames are stored once, and come back as images."""
    arrays = keras.tree.flatten(migrated_state("v1/dqn_frames.keras")["replay"])
    assert [x.shape for x in arrays if getattr(x, "dtype", None) == np.uint8] == [(7, 1024)]
    env = recipes.Screen()
    shown = [env.reset()[0].tobytes(), *(env.step(0)[0].tobytes() for _ in range(4))]
    assert {image.tobytes() for image in agent.replay.sample(64).observation} == set(shown)


def check_subclass(agent):
    assert (type(agent), agent.shaping, agent.fits) == (recipes.ShapedDQN, 0.5, 1)
    assert agent.reward_model.kernel.numpy().all()  # It starts at zero.


def check_no_smoothing_and_no_overlap(agent):
    assert (agent.target_noise, agent.overlap, agent.scales_rewards) == (0, False, False)


CHECKS = {
    "v1/ppo_shared.keras": check_shared_layers,
    "v1/dqn_frames.keras": check_frames,
    "v1/dqn_subclass.keras": check_subclass,
    "v1/dqn_subclass.weights.h5": check_subclass,
    "0.2.0/dqn_subclass.keras": check_subclass,
    "v1/naf.weights.h5": check_no_smoothing_and_no_overlap,
    "v1/naf_default.keras": check_no_smoothing_and_no_overlap,
}


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_opens_whole_acts_as_it_did_and_trains_on(name):
    recipe = AGENTS[name]
    agent = opened(name)
    assert_has_state_of(name, agent.get_state())
    if name in CHECKS:
        CHECKS[name](agent)
    trace_nothing(agent)
    assert_predicts_as(agent, name)
    assert_as_recorded(recipe.actions(agent), name, "actions")

    updates = agent.updates
    before = agent.get_weights()
    outputs = recipe.outputs(agent)
    steps = 4  # A screen has an update in so many.
    if isinstance(agent.network, kn.planning.ASNet):  # Untrained, it would play for long.
        problem = load("gripper", 2, heuristics=agent.network.heuristics, max_episode_steps=1)
        recipe = recipe._replace(env=lambda: problem)
    recipe.fit(agent, steps)
    assert agent.updates > updates > 0
    assert isinstance(agent, kn.agents.Imitation) or agent.env_steps == recipe.steps + steps
    assert not np.array_equal(recipe.outputs(agent), outputs)
    if isinstance(agent, recipes.ShapedDQN):
        place = [id(weight) for weight in agent.weights].index(id(agent.reward_model.kernel))
        assert (agent.get_weights()[place] != before[place]).all()


@pytest.mark.parametrize("name", ["v1/rainbow.keras", "0.2.0/rainbow_saved_again.weights.h5"])
def test_an_agent_that_standardized_outside_acts_as_it_did_when_saved_again(name, tmp_path):
    opened(name).save(tmp_path / "again.keras")
    assert_predicts_as(keras.saving.load_model(tmp_path / "again.keras"), name)


def test_an_agent_that_is_built_already_takes_an_old_default_network(tmp_path):
    name = "v1/dqn_default.weights.h5"
    agent = AGENTS[name].make()
    agent.compile()
    agent.build_for(AGENTS[name].env)
    opened(name).network.save_weights(tmp_path / "network.weights.h5")
    agent.network.load_weights(tmp_path / "network.weights.h5")  # It rescaled a narrow range.
    assert_predicts_as(agent, name)
    agent.load_weights(FIXTURES / name)
    assert_has_state_of(name, agent.get_state())
    agent.save(tmp_path / "again.keras")
    assert_predicts_as(keras.saving.load_model(tmp_path / "again.keras"), name)


def test_an_agent_that_is_built_already_takes_an_old_default_replay():
    name = "v1/naf_default.keras"
    saved = opened(name)
    agent = kn.agents.NAF(saved.network)
    agent.build_for(AGENTS[name].env)
    assert agent.replay.capacity != saved.replay.capacity
    agent.load_weights(FIXTURES / name)
    assert_has_state_of(name, agent.get_state())


def test_a_default_network_of_the_same_shapes_gives_way_to_the_old_one():
    name = "v1/ppo_gaussian.keras"
    units = {"normalize_observations": False, "normalize_rewards": False}
    agent = kn.agents.PPO(rollout_steps=20, **units, **recipes.SMALL)
    agent.build_for(AGENTS[name].env)
    agent.load_weights(FIXTURES / name)
    assert_predicts_as(agent, name)


def test_bare_weights_of_a_default_network_that_had_other_activations_are_refused(tmp_path):
    name = "v1/ppo_gaussian.keras"
    saved = opened(name)
    agent = AGENTS[name].make()
    agent.build_for(AGENTS[name].env)
    for network in ("network", "value_network"):
        getattr(saved, network).save_weights(tmp_path / "bare.weights.h5")
        with pytest.raises(ValueError, match="layers were others"):
            getattr(agent, network).load_weights(tmp_path / "bare.weights.h5")


def test_bare_weights_of_actor_critics_tanh_policy_act_as_they_did(tmp_path):
    name = "0.2.0/actor_critic.weights.h5"
    saved = opened(name)
    saved.network.save_weights(tmp_path / "bare.weights.h5")
    agent = AGENTS[name].make()
    agent.build_for(AGENTS[name].env)
    observation = np.float32([1, 0, 8])
    agent.act(observation)
    assert agent.network.get_layer("hidden_1").activation is keras.activations.relu
    agent.network.load_weights(tmp_path / "bare.weights.h5")
    assert_allclose(agent.act(observation), saved.act(observation), rtol=1e-5)


SCREEN = "0.2.0/dqn_screen.weights.h5"


def test_an_agent_with_no_arguments_takes_the_encoder_and_the_settings_of_a_screen():
    agent = kn.agents.DQN()
    agent.build_for(AGENTS[SCREEN].env)
    agent.load_weights(FIXTURES / SCREEN)
    assert (agent.encoder, agent.n_step, agent.double) == ("nature", 3, True)
    assert_has_state_of(SCREEN, agent.get_state())
    with pytest.raises(ValueError, match="saved with {'encoder': 'nature'}"):
        kn.agents.DQN(encoder="patches").load_weights(FIXTURES / SCREEN)


def test_bare_weights_for_a_screen_bring_their_encoder(tmp_path):
    saved = opened(SCREEN)
    saved.network.save_weights(tmp_path / "network.weights.h5")
    keras.saving.save_weights(saved, tmp_path / "agent.weights.h5")
    with h5py.File(tmp_path / "agent.weights.h5", "a") as file:
        del file["vars/agent_state"]  # Format 1 had the weights alone.

    def built(**settings):
        agent = kn.agents.DQN(hidden_units=4, **settings)
        agent.compile("sgd", jit_compile=False, run_eagerly=True)
        agent.build_for(AGENTS[SCREEN].env)
        return agent

    agent = built()
    keras.saving.load_weights(agent, tmp_path / "agent.weights.h5")
    assert_predicts_as(agent, SCREEN)
    agent = built()
    network = agent.network
    network.load_weights(tmp_path / "network.weights.h5")
    assert_predicts_as(agent, SCREEN)
    assert_as_recorded(np.ravel(network(recipes.screens())), SCREEN)
    with pytest.raises(ValueError, match='not of a network with the encoder "patches"'):
        built(encoder="patches").network.load_weights(tmp_path / "network.weights.h5")


def test_bare_weights_for_a_grid_are_not_blurred(tmp_path):
    name = "0.2.0/dqn_grid.weights.h5"
    opened(name).network.save_weights(tmp_path / "network.weights.h5")
    agent = AGENTS[name].make()
    agent.build_for(AGENTS[name].env)
    assert agent.network.get_layer("blur").vertical.numpy().all()
    agent.network.load_weights(tmp_path / "network.weights.h5")
    assert_predicts_as(agent, name)


def test_an_agent_names_the_loader_of_weights_that_have_no_state():
    with pytest.raises(ValueError, match=r"keras\.saving\.load_weights\(agent"):
        plain_agent().load_weights(FIXTURES / "0.2.0" / KERAS_WEIGHTS)


@pytest.mark.parametrize("release", RELEASES)
def test_weights_that_keras_wrote_open_and_train_on(release):
    name = f"{release}/{KERAS_WEIGHTS}"
    agent = plain_agent()
    agent.build_for(PLAIN.env)
    keras.saving.load_weights(agent, FIXTURES / name)
    assert_predicts_as(agent, name, PLAIN)
    # These files are in Keras's layout. In format 1 they have arrays and no state.
    with h5py.File(FIXTURES / name) as file:
        names = []
        file.visit(names.append)
        names = [n for n in names if "agent_state" not in n]
        saved = {file[n][()].tobytes() for n in names if isinstance(file[n], h5py.Dataset)}
    own = agent.weights + agent.optimizer.variables
    if release == "v1":
        own = [variable for variable in own if variable.name != "statistics"]
    assert {variable.numpy().tobytes() for variable in own} == saved
    iterations = int(agent.optimizer.iterations)
    PLAIN.fit(agent, 22)
    assert int(agent.optimizer.iterations) > iterations > 0


@pytest.mark.parametrize("release", RELEASES)
def test_a_backup_is_resumed_and_its_fit_finishes(release, tmp_path):
    name = f"{release}/{BACKUP}"
    folder = shutil.copytree(FIXTURES / name, tmp_path / BACKUP)
    agent = plain_agent()
    begun = []

    def note(epoch, logs):
        begun.append((epoch, agent.env_steps, PLAIN.outputs(agent), agent.get_state()))

    recipes.fit_with_backup(agent, folder, keras.callbacks.LambdaCallback(on_epoch_begin=note))
    [(epoch, steps, outputs, state)] = begun
    assert (epoch, steps) == (2, 40)
    assert_as_recorded(outputs, name)
    assert_has_state_of(f"{name}/latest.weights.h5", state)
    assert (agent.env_steps, agent.updates) == (60, 20) and not folder.exists()


def test_a_backup_is_resumed_on_an_environment_whose_mask_it_did_not_use(tmp_path):
    class Masked(gym.Wrapper):
        def action_masks(self):
            return np.ones(self.action_space.n)

    folder = shutil.copytree(FIXTURES / "v1" / BACKUP, tmp_path / BACKUP)
    options = {"callbacks": [keras.callbacks.BackupAndRestore(folder)], "verbose": 0}
    env = Masked(gym.make(PLAIN.env))
    with pytest.raises(ValueError, match="learned without a mask.*mask_key=None"):
        PLAIN.make().fit(env, 60, **options)
    agent = kn.agents.DQN.from_config(PLAIN.make().get_config() | {"mask_key": None})
    agent.compile(jit_compile=False, run_eagerly=True)
    agent.fit(env, 60, steps_per_epoch=20, **options)
    assert (agent.env_steps, agent.updates) == (60, 20)


def test_logged_rows_that_were_summed_are_stored_again_as_single_steps():
    agent = opened("0.2.0/dqn_offline.weights.h5")
    trace_nothing(agent)
    data = recipes.cart_log()
    held = len(agent.replay)
    for _ in range(2):
        agent.fit_offline(data, 1, verbose=0)
        assert len(agent.replay) == held + len(data)
    rewards = agent.replay.get_state()["columns"]["reward"]
    np.testing.assert_array_equal(rewards[held:], data.rewards)


def test_logged_data_opens_whole_and_trains_an_agent():
    data = kn.Dataset.load(FIXTURES / "0.2.0/logged.h5")
    assert (data.observation_space, data.action_space) == recipes.LOGGED_SPACES
    for name, column in recipes.LOGGED_COLUMNS.items():
        np.testing.assert_equal(getattr(data, name), column)
    agent = plain_agent()
    agent.fit_offline(data, 1, verbose=0)
    assert agent.updates == 1


def test_logged_mixed_actions_and_probabilities_open_whole():
    mixed = kn.Dataset.load(FIXTURES / "0.3.0/logged_mixed.h5")
    assert mixed.action_space == recipes.MIXED
    for name, column in (recipes.LOGGED_COLUMNS | {"actions": recipes.MIXED_ACTIONS}).items():
        np.testing.assert_equal(getattr(mixed, name), column)
    data = kn.Dataset.load(FIXTURES / "0.3.0/logged_probabilities.h5")
    assert data.action_probabilities.tolist() == recipes.PROBABILITIES
    agent = plain_agent()
    agent.fit_offline(data, 1, verbose=0)
    assert agent.updates == 1


def test_a_logged_row_whose_next_mask_was_invented_gives_no_target():
    data = kn.Dataset.load(FIXTURES / "0.2.0/logged_masks.h5")
    assert data.rewards.tolist() == [1, 2, 3, 4]
    agent = plain_agent()
    agent.fit_offline(data, 1, verbose=0)
    assert agent.replay.get_state()["columns"]["reward"].tolist() == [1, 3, 4]


def test_logged_sums_open_whole_and_give_no_targets():
    name = "0.2.0/logged_sums.h5"
    data = kn.Dataset.load(FIXTURES / name)
    assert data.rewards.tolist() == recorded(name)
    with pytest.raises(ValueError, match="span several steps, summed with gamma=0.99"):
        plain_agent().fit_offline(data, 1, verbose=0)


def test_a_data_set_of_labels_opens_whole_and_trains_an_agent():
    agent = AGENTS["0.2.0/imitation.keras"].make()
    agent.compile(jit_compile=False, run_eagerly=True)
    agent.fit(dataset=FIXTURES / "0.2.0/imitation_data.h5", epochs=1, verbose=0)
    assert agent.updates == 3
    assert_same(agent.get_state()["replay"], migrated_state("0.2.0/imitation.keras")["replay"])


@pytest.mark.parametrize("release", RELEASES)
def test_a_model_with_every_layer_opens(release):
    name = f"{release}/layers.keras"
    model = keras.saving.load_model(FIXTURES / name)
    assert_as_recorded(recipes.layer_outputs(model), name)


def test_a_default_network_opens_by_itself_with_its_statistics():
    network = keras.saving.load_model(FIXTURES / "0.2.0/network.keras")
    outputs = np.ravel(network(recipes.ramp(3, 4)))
    assert_as_recorded(outputs, "0.2.0/network.keras")


@pytest.mark.parametrize(
    ("name", "run", "drawn"),
    [
        # The agent's file has no run id, so it begins a curve of its own.
        ("v1/rainbow.keras", None, [30, 60, np.nan, 60, 61]),
        # Curves of one name are drawn as one.
        ("0.2.0/rainbow.weights.h5", "first", [0, 30, 60, 61]),
        ("0.3.0/rainbow.weights.h5", "first", [0, 30, 60, 61]),
    ],
)
def test_sigma_logs_are_read_and_appended_to(name, run, drawn, tmp_path):
    for log in ("sigma.csv", "sigma.db"):
        shutil.copy((FIXTURES / name).with_name(log), tmp_path)
    logs = [tmp_path / "sigma.csv", f"sqlite:///{tmp_path}/sigma.db"]
    agent = opened(name)
    trace_nothing(agent)
    loggers = [kn.callbacks.SigmaLogger(log, run=run) for log in logs]
    agent.fit("CartPole-v1", 1, callbacks=loggers, verbose=0)
    np.testing.assert_equal(kn.plots.sigma(logs[0]).axes[0].lines[0].get_xdata(), drawn)
    steps = sqlite3.connect(tmp_path / "sigma.db").execute("SELECT DISTINCT step FROM sigma")
    assert {step for (step,) in steps} == set(drawn) - {np.nan}
