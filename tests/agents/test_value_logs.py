"""`q_value` and `explained_variance`, by hand, and beside a subclass's own logs."""

import keras
import numpy as np
import pytest
from gymnasium.spaces import Box
from keras import ops

import keras_noisy as kn
from keras_noisy.agents import DQN, CategoricalValues, Objective, QuantileValues
from tests.agents import test_policy_gradient as rollouts
from tests.helpers import Counter, Random, linear, quick

STATES = np.array([[1.0], [2.0], [3.0]])
BATCH = kn.Transition(STATES, [0, 1, 1], [1, 1, 1], [0.5] * 3, STATES, weight=[1, 0.1, 0.1])


def eager(agent, env=None):
    agent.build_for(env or Counter())
    agent.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    return agent


def two_by_two(bias):
    return keras.Sequential([keras.Input((1,)), linear(bias), keras.layers.Reshape((2, 2))])


@pytest.mark.parametrize(
    ("make_network", "distribution"),
    [
        (lambda: linear([3, 6]), None),
        (lambda: two_by_two([2, 4, 0, 12]), QuantileValues(2)),
        (lambda: two_by_two([np.log(3), 0, 0, 0]), CategoricalValues(2, 0, 12)),
    ],
)
def test_q_value_is_the_plain_mean_over_the_actions_taken(make_network, distribution):
    agent = eager(DQN(make_network(), distribution=distribution))
    assert agent.train_on_batch(BATCH)["q_value"] == pytest.approx((3 + 6 + 6) / 3)


@pytest.mark.parametrize("distribution", [None, CategoricalValues(5, 0, 5e5)])
def test_q_value_is_in_the_environments_units(distribution):
    agent = quick(DQN, hidden_units=4, noisy=False, distribution=distribution, learning_starts=99)
    env = Counter(reward=lambda step: 1000.0 + step % 3)
    eager(agent, env).fit(env, 104, verbose=0)
    logged = agent.train_on_batch(BATCH)["q_value"]
    assert agent.return_scale > 10
    assert logged == pytest.approx(agent.predict(STATES)[[0, 1, 2], [0, 1, 1]].mean(), rel=1e-4)


def test_q_value_of_a_posterior():
    inputs = keras.Input((1,))
    head = kn.layers.PosteriorHead(2, prior_scale=0)
    model = keras.Model(inputs, head(inputs, inputs))
    for weight in (head.kernel, head.kernel_sigma):
        weight.assign(ops.zeros(weight.shape))
    head.bias.assign([3, 6])
    assert eager(kn.agents.PosteriorDQN(model)).train_on_batch(BATCH)["q_value"] == 5


def test_q_value_of_naf():
    inputs = keras.Input((1,))
    x = linear([10, 0, 2])(inputs)
    outputs = {"value": x[:, 0], "mu": x[:, 1:2], "cholesky": x[:, 2:, None]}
    agent = eager(kn.agents.NAF(keras.Model(inputs, outputs)), Random(*[Box(-1, 1, (1,))] * 2))
    logs = agent.train_on_batch(BATCH._replace(action=[[0.0], [0.5], [1.0]]))
    assert logs["q_value"] == pytest.approx((10 + 9.5 + 8) / 3)


def test_q_value_leaves_out_the_padding_of_sequences():
    inputs = keras.Input((None, 1))
    memory = keras.layers.GRU(1, return_sequences=True)(inputs)
    head = keras.layers.Dense(2, kernel_initializer="zeros")
    model = keras.Model(inputs, head(memory) + 7)
    agent = quick(DQN, model, sequence_length=4, normalize_rewards=False)
    history = eager(agent).fit(Counter(length=3), 12, verbose=0).history
    assert history["q_value"] == pytest.approx([7])


class OwnLog(DQN):
    def compute_td_logs(self, batch, outputs):
        return {"q_value": ops.max(outputs)}


class OwnObjective(DQN):
    def objectives(self):
        def loss(batch, step):
            largest = ops.max(step.online("network", batch.observation))
            return {"loss": largest, "q_value": largest}

        return [*super().objectives(), Objective("own", loss)]


class OwnOutputs(DQN):
    def build_networks(self, spaces, builder):
        self.add_network("network", self.network, target=kn.agents.Target())

    def compute_td_loss(self, batch, online, target):
        loss = online(batch.observation)[:, 0]
        return loss, loss


class OwnObservations(DQN):
    def compute_td_loss(self, batch, online, target):
        loss = online(ops.concatenate([batch.observation] * 2))[::2, 0]
        return loss, loss


@pytest.mark.parametrize(
    ("subclass", "expected"),
    [(OwnLog, 6), (OwnObjective, 6), (OwnOutputs, None), (OwnObservations, None)],
)
def test_a_subclass_keeps_its_q_value_and_gets_no_false_one(subclass, expected):
    assert eager(subclass(linear([3, 6]))).train_on_batch(BATCH).get("q_value") == expected


def one_step_episodes(states, rewards):
    states = np.array(states, float)[:, None]
    ended = np.ones(len(states), bool)
    return kn.Rollout(states, [0] * len(states), rewards, ended, ~ended, states)


def policy_gradient(agent_class=kn.agents.ActorCritic, **settings):
    """Its baseline is V(s) = s."""
    agent = agent_class(rollouts.linear(2), rollouts.linear(1, slope=1), **settings)
    return eager(agent, rollouts.Bandit())


# The returns have a variance of 5, and their errors 0, 0, 0 and 4 one of 3.
FOUR_EPISODES = one_step_episodes([0, 2, 4, 2], [0, 2, 4, 6])


def test_explained_variance_is_that_of_the_whole_rollout_without_its_padding():
    agent = policy_gradient(kn.agents.PPO, rollout_steps=8, batch_size=2, update_epochs=1)
    assert agent.train_on_batch(FOUR_EPISODES)["explained_variance"] == pytest.approx(1 - 3 / 5)


@pytest.mark.parametrize("states", [[0.3], [0.1, 7.7, 100.3]])
def test_equal_returns_have_no_variance_to_explain(states):
    rollout = one_step_episodes(states, [0.1] * len(states))
    assert policy_gradient().train_on_batch(rollout)["explained_variance"] == 0


class OwnTerm(kn.agents.ActorCritic):
    def policy_loss(self, log_probability, batch):
        return super().policy_loss(log_probability, batch) | {"explained_variance": batch.target}


class OwnPreparation(kn.agents.ActorCritic):
    def prepare(self, rollout, step):
        prepared = super().prepare(rollout, step)
        return {name: prepared[name] for name in ("advantage", "target", "old", "value")}


@pytest.mark.parametrize(("subclass", "expected"), [(OwnTerm, 3), (OwnPreparation, None)])
def test_a_subclass_keeps_its_explained_variance_or_has_none(subclass, expected):
    logs = policy_gradient(subclass).train_on_batch(FOUR_EPISODES)
    assert logs.get("explained_variance") == expected
