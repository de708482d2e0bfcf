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
    agent.level = 1.0
    agent.compile(jit_compile=False)
    agent.build_for(Counter())
    zeros = np.zeros((2, 1), np.float32)
    batch = kn.Transition(zeros, [0, 1], reward=[0, 0], discount=[0, 0], next_observation=zeros)
    assert agent.train_on_batch(batch)["loss"] == 1
    agent.level = 3.0
    assert agent.train_on_batch(batch)["loss"] == 3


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
    assert held <= {"decide", "scale_outputs", "prepare", "rollout_length"}
