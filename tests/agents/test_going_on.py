"""A saved agent goes on under other settings."""

import functools

import keras
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from examples.ddpg import DDPG
from keras_noisy.agents import DQN
from keras_noisy.replay import Prioritized, Uniform
from tests.helpers import Counter, assert_same, linear, quick, stored


def eager(*args, **settings):
    """An agent that traces nothing, since these tests make only a few steps and updates."""
    agent = quick(*args, **settings)
    agent.run_eagerly = True
    return agent


def collected(path, steps=10, model=None, **settings):
    """Saves an agent whose rewards count its steps, and that has not learned."""
    agent = eager(DQN, model or linear([0, 0]), **{"n_step": 1, "learning_starts": 99} | settings)
    agent.fit(Counter(4, reward=float), steps, verbose=0)
    agent.save_weights(path)
    return agent


@pytest.fixture(scope="module")
def file_with(tmp_path_factory):
    """Returns the file of an agent with a given replay. Each row's priority is its reward."""

    @functools.cache
    def write(kind, capacity):
        path = tmp_path_factory.mktemp("replay") / "a.weights.h5"
        agent = collected(path, replay=kind(capacity))
        if kind is Prioritized:
            masses = stored(agent)["reward"].astype(float)
            agent.replay.set_state(agent.replay.get_state() | {"masses": masses})
            agent.save_weights(path)
        return path

    return write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.weights.h5"


def test_a_new_gamma_corrects_single_steps(path):
    collected(path, 5)
    agent = quick(DQN, linear([0, 0]), gamma=0.5)
    agent.load_weights(path)
    assert stored(agent)["discount"].tolist() == [0.5, 0.5, 0.5, 0, 0.5]
    assert stored(agent)["reward"].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("gamma", [0.99, 1.0])
def test_a_new_gamma_refuses_summed_rewards(path, gamma):
    collected(path, n_step=3, gamma=gamma)
    agent = quick(DQN, linear([0, 0]), gamma=0.5)
    with pytest.raises(ValueError, match="10 rows of its replay.*`include_replay=False`"):
        agent.load_weights(path)
    assert not agent.built
    agent.load_weights(path, include_replay=False)
    assert (len(agent.replay), agent.env_steps) == (0, 10)


@pytest.mark.parametrize("saved", [Uniform, Prioritized])
@pytest.mark.parametrize("kind", [Uniform, Prioritized])
@pytest.mark.parametrize(("before", "after"), [(7, 4), (7, 20), (20, 4), (20, 12), (7, 7)])
def test_another_replay_keeps_the_newest_rows(file_with, saved, kind, before, after):
    agent = eager(DQN, linear([0, 0]), replay=kind(after), n_step=1)
    agent.load_weights(file_with(saved, before))
    kept = min(before, after, 10)
    rewards = stored(agent)["reward"]
    assert sorted(rewards) == list(range(11 - kept, 11))
    if kind is Prioritized:
        assert_allclose(agent.replay.get_state()["masses"], rewards if saved is kind else 1, 1e-5)
    agent.fit(Counter(reward=lambda _: 11), 1, verbose=0)
    assert sorted(stored(agent)["reward"]) == list(range(12 - min(kept + 1, after), 12))


def test_sequences_keep_their_links_in_a_smaller_replay(path):
    def model():
        layers = [keras.layers.SimpleRNN(2, return_sequences=True), keras.layers.Dense(2)]
        return keras.Sequential([keras.Input((None, 1)), *layers])

    collected(path, model=model(), sequence_length=3, replay=Uniform(7))
    agent = quick(DQN, model(), sequence_length=3, replay=Uniform(5), gamma=0.5)
    agent.load_weights(path)
    columns = stored(agent)
    assert columns["reward"].tolist() == [6, 7, 8, 9, 10]
    assert columns["previous"].tolist() == [-2, 0, 1, -1, 3]
    assert columns["following"].tolist() == [1, 2, -1, 4, -1]
    assert columns["discount"].tolist() == [0.5, 0.5, 0, 0.5, 0.5]


def test_a_load_can_skip_the_replay(file_with):
    agent = quick(DQN, linear([0, 0]))
    agent.load_weights(file_with(Uniform, 20), include_replay=False)
    assert (len(agent.replay), agent.env_steps) == (0, 10)


def like_layers(frozen=None, **optimizer):
    """Both layers have weights of the same shapes, so shapes cannot tell their slots apart."""
    layers = [keras.layers.Dense(2, name=name) for name in ("first", "second")]
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.RepeatVector(2), keras.layers.Flatten(), *layers]
    )
    if frozen:
        model.get_layer(frozen).trainable = False
    return eager(DQN, model, optimizer=keras.optimizers.Adam(0.01, **optimizer))


def slots(agent, layer):
    return [v.numpy() for v in agent.optimizer.variables if f"_{layer}_" in v.name]


@pytest.mark.filterwarnings("error")
def test_freezing_between_two_fits_keeps_the_optimizers_state(tmp_path):
    agent = like_layers(use_ema=True)
    agent.run_eagerly = False  # A trace from before the freezing would still train that layer.
    agent.fit(Counter(), 20, verbose=0)
    agent.network.get_layer("first").trainable = False
    frozen = agent.network.get_weights()[0]
    agent.fit(Counter(), 8, verbose=0)
    assert_array_equal(agent.network.get_weights()[0], frozen)
    agent.run_eagerly = True
    agent.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    for each in (agent, loaded):
        each.network.get_layer("first").trainable = True
        each.fit(Counter(), 4, verbose=0)
    assert_same(loaded.get_state(), agent.get_state())


@pytest.mark.parametrize("built", [False, True])
def test_a_file_loads_where_other_layers_are_frozen(path, built):
    saved = like_layers("first", use_ema=True)
    agent = like_layers(use_ema=True)
    saved.fit(Counter(), 12, verbose=0)
    saved.save_weights(path)
    if built:
        agent.build_for(Counter())
    agent.load_weights(path)
    assert int(agent.optimizer.iterations) == 2 and slots(saved, "second")[0].any()
    assert_same(slots(agent, "second"), slots(saved, "second"))
    assert_array_equal(slots(agent, "first")[0], agent.network.get_weights()[0])  # Its average.
    agent.fit(Counter(), 2, verbose=0)
    agent.save_weights(path)
    saved.load_weights(path)
    assert_same(slots(saved, "second"), slots(agent, "second"))


def test_several_objectives_keep_their_state_with_a_frozen_layer(path):
    saved = eager(DDPG, hidden_units=4)
    saved.fit("Pendulum-v1", 10, verbose=0)
    saved.save_weights(path)
    agent = DDPG(hidden_units=4)
    agent.build_for("Pendulum-v1")
    agent.network.get_layer("hidden_1").trainable = False
    agent.compile(saved.default_optimizer())
    agent.load_weights(path)
    own, theirs = (x._compilation.optimizers["critic"].variables for x in (agent, saved))
    assert_same([v.numpy() for v in own], [v.numpy() for v in theirs])
    assert (
        int(agent._compilation.optimizers["actor"].iterations)
        == int(saved._compilation.optimizers["actor"].iterations)
        > 0
    )


class Unregistered(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01

    def get_config(self):
        return {}


def test_an_unknown_schedule_needs_an_optimizer_of_your_own(tmp_path, monkeypatch):
    schedule = Unregistered()
    saved = eager(DQN, linear([0, 0]), optimizer=keras.optimizers.SGD(schedule))
    saved.fit(Counter(), 12, verbose=0)
    saved.save(tmp_path / "a.keras")
    monkeypatch.delitem(globals(), "Unregistered")
    loaded = keras.saving.load_model(tmp_path / "a.keras", compile=False)
    other = DQN(linear([0, 0]))
    with pytest.raises(ValueError, match="Keras does not know its optimizer"):
        other.load_weights(tmp_path / "a.keras")
    assert loaded.optimizer is None and not other.built
    other.compile(keras.optimizers.SGD(schedule))
    other.load_weights(tmp_path / "a.keras")
    assert int(other.optimizer.iterations) == int(saved.optimizer.iterations) > 0
    for agent in (loaded, other):
        assert len(agent.replay) == 12
        assert_same(agent.get_weights(), saved.get_weights())
    loaded.compile(jit_compile=False, run_eagerly=True)
    loaded.fit(Counter(), 4, verbose=0)
    assert loaded.updates == 4


def test_a_setting_that_the_file_would_overrule_is_refused(path):
    saved = DQN(hidden_units=2)
    saved.build_for(Counter(masked=True))
    saved.save_weights(path)
    settings = {"mask_key": None, "normalize_observations": False, "normalize_rewards": False}
    for name, value in settings.items():
        with pytest.raises(ValueError, match=f"saved with.*{name}"):
            DQN(hidden_units=2, **{name: value}).load_weights(path)


def test_an_option_passed_at_its_default_outlasts_a_load(tmp_path):
    path = tmp_path / "agent.weights.h5"
    saved = DQN(hidden_units=4)
    saved.compile(run_eagerly=True, steps_per_execution=4, overlap=False)
    saved.build_for("CartPole-v1")
    saved.save_weights(path)
    agent = DQN(hidden_units=4)
    agent.compile(run_eagerly=False, steps_per_execution="auto")
    for _ in range(2):
        agent.load_weights(path)
        assert agent.run_eagerly is False
        assert agent.steps_per_execution == "auto"
        assert agent.overlap is False
