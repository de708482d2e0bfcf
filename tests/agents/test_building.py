"""A build replaces all that an earlier one made, and one that fails leaves nothing behind."""

import gc
import types

import keras
import numpy as np
import pytest

import keras_noisy as kn
from tests.helpers import Counter, assert_same


class WithExtras(kn.agents.DQN):
    """Makes a weight and a layer of its own in `build_networks`."""

    fails = False

    def build_networks(self, spaces, builder):
        self.temperature = self.add_weight(shape=(), initializer="ones", name="temperature")
        self.extra = keras.layers.Dense(builder.hidden_units[0])
        self.extra.build((None, 1))
        super().build_networks(spaces, builder)
        if self.fails:
            raise RuntimeError("The hook failed.")


def built(**settings):
    agent = WithExtras(noisy=False, seed=0, **settings)
    agent.build_for(Counter())
    return agent


def shapes(agent):
    return [tuple(variable.shape) for variable in agent.variables]


def test_a_build_that_failed_leaves_no_weight_behind():
    agent = WithExtras(noisy=False, seed=0, hidden_units=3)
    agent.fails = True
    with pytest.raises(RuntimeError, match="The hook failed"):
        agent.build_for(Counter())
    assert agent.variables == [] and not hasattr(agent, "extra")
    agent.fails = False
    agent.build_for(Counter())
    assert shapes(agent)[-3:] == [(), (1, 3), (3,)]
    assert shapes(agent) == shapes(built(hidden_units=3))


def test_a_file_of_other_settings_replaces_what_the_hook_made(tmp_path):
    saved = built(hidden_units=3)
    saved.temperature.assign(0.25)
    saved.save_weights(tmp_path / "agent.weights.h5")
    agent = built()
    agent.load_weights(tmp_path / "agent.weights.h5")
    assert_same(agent.get_state(), saved.get_state())
    assert agent.temperature.numpy() == 0.25 and agent.extra.units == 3


def test_a_refused_file_brings_back_what_the_hook_made(tmp_path):
    other = kn.agents.DQN(noisy=False, hidden_units=3)
    other.build_for(Counter())
    other.save_weights(tmp_path / "agent.weights.h5")
    agent = built()
    variables = agent.variables
    with pytest.raises(ValueError, match="left as it was"):
        agent.load_weights(tmp_path / "agent.weights.h5")
    assert list(map(id, agent.variables)) == list(map(id, variables))
    assert agent.temperature is variables[-3] and agent.extra.kernel is variables[-2]


def test_a_first_mask_keeps_the_weights_that_the_hook_made():
    agent = built(hidden_units=3)
    agent.temperature.assign(0.25)
    weights = agent.get_weights()
    agent.build_for(Counter(masked=True))
    assert_same(agent.get_weights(), weights)
    assert agent.temperature.numpy() == 0.25


def test_a_loss_follows_an_attribute_that_was_changed_after_tracing():
    class Constant(kn.agents.DQN):
        def compute_td_loss(self, batch, online, target):
            loss = 0 * online(batch.observation)[:, 0] + self.level
            return loss, loss

    agent = Constant(noisy=False, hidden_units=2, normalize_rewards=False)
    agent.level = np.float32(1)
    agent.compile(jit_compile=False)
    agent.build_for(Counter())
    zeros = np.zeros((2, 1), np.float32)
    batch = kn.Transition(zeros, [0, 1], reward=[0, 0], discount=[0, 0], next_observation=zeros)
    assert agent.train_on_batch(batch)["loss"] == 1
    agent.level = 3.0
    assert agent.train_on_batch(batch)["loss"] == 3


def test_an_update_follows_an_add_ons_numpy_attribute():
    class Level(kn.agents.AddOn):
        def logs(self, batch, step):
            return {"level": 0 * batch.reward + self.level}

    add_on = Level()
    add_on.level = np.float32(1)
    agent = kn.agents.DQN(noisy=False, hidden_units=2, add_ons=[add_on])
    agent.compile(jit_compile=False)
    agent.build_for(Counter())
    zeros = np.zeros((2, 1), np.float32)
    batch = kn.Transition(zeros, [0, 1], reward=[0, 0], discount=[0, 0], next_observation=zeros)
    assert agent.train_on_batch(batch)["level"] == 1
    add_on.level = np.float32(3)
    assert agent.train_on_batch(batch)["level"] == 3


def test_freezing_the_agent_reaches_a_layer_that_the_hook_made():
    agent = built(hidden_units=3)
    agent.trainable = False
    assert not agent.extra.trainable


def test_a_compile_option_on_the_class_is_refused():
    with pytest.raises(TypeError, match="`overlap` would have no effect"):
        type("Patient", (kn.agents.DQN,), {"overlap": False})


def test_a_file_sets_what_a_constructor_derives_from_its_arguments(tmp_path):
    class Derives(kn.agents.DQN):
        def __init__(self, **settings):
            super().__init__(noisy=False, hidden_units=2, **settings)
            self.horizon = 1 / (1 - self.gamma)
            self.label = "new"

    saved = Derives(gamma=0.5)
    saved.build_for(Counter())
    saved.save_weights(tmp_path / "agent.weights.h5")
    agent = Derives()
    agent.label = "mine"
    agent.load_weights(tmp_path / "agent.weights.h5")
    assert (agent.gamma, agent.horizon, agent.label) == (0.5, 2.0, "mine")


def test_any_error_within_a_load_leaves_the_replay_whole(tmp_path):
    class Fussy(kn.agents.DQN):
        def set_state(self, state):
            if self.gamma == 0.5:
                raise RuntimeError("Not this one.")
            super().set_state(state)

    saved = Fussy(noisy=False, hidden_units=2, gamma=0.5)
    saved.build_for(Counter())
    saved.save_weights(tmp_path / "agent.weights.h5")
    agent = Fussy(noisy=False, hidden_units=2, replay=kn.replay.Uniform(10))
    agent.build_for(Counter())
    zeros = np.zeros((2, 1), np.float32)
    agent.replay.add(kn.Transition(zeros, [0, 1], [0, 0], [0, 0], zeros))
    before = agent.get_state()
    with pytest.raises(RuntimeError, match="Not this one"):
        agent.load_weights(tmp_path / "agent.weights.h5")
    assert len(agent.replay) == 2
    assert_same(agent.get_state(), before)


@keras.saving.register_keras_serializable("tests")
class WithTeacher(kn.agents.DQN):
    def __init__(self, network=None, **settings):
        super().__init__(network, **settings)
        self.teacher = kn.agents.DQN(noisy=False, hidden_units=2)
        self.teacher.build_for(Counter())


def test_an_agent_within_an_agent_is_saved_whole(tmp_path):
    agent = WithTeacher(noisy=False, hidden_units=2)
    agent.build_for(Counter())
    agent.teacher.env_steps = 7
    agent.save(tmp_path / "agent.keras")
    assert keras.saving.load_model(tmp_path / "agent.keras").teacher.env_steps == 7


def methods_held(root, agent):
    """Returns the names of the agent's methods that `root` leads to, and "self" for the agent."""
    found = set()
    seen = set()
    waiting = [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if item is agent:
            found.add("self")
        elif isinstance(item, types.MethodType) and item.__self__ is agent:
            found.add(item.__name__)
        elif isinstance(item, types.FunctionType):
            waiting += item.__closure__ or ()
        elif not isinstance(item, type | types.ModuleType):
            waiting += gc.get_referents(item)
    return found


@pytest.mark.parametrize(
    ("agent_class", "env"),
    [
        (kn.agents.DQN, "CartPole-v1"),
        (kn.agents.PPO, "CartPole-v1"),
        (kn.agents.SAC, "Pendulum-v1"),
        (kn.agents.Imitation, "CartPole-v1"),
    ],
)
def test_the_parts_hold_nothing_of_the_agent_but_its_hooks(agent_class, env):
    agent = agent_class(hidden_units=2)
    agent.build_for(env)
    held = methods_held(agent._parts, agent)
    assert "decide" in held
    assert held <= {"decide", "scale_outputs", "prepare", "rollout_length", "begin_stage"}
