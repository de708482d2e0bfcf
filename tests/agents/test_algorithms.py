"""The interface for writing an algorithm, on networks small enough to follow by hand."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import ops
from numpy.testing import assert_allclose

import keras_noisy as kn
from examples.ddpg import DDPG
from examples.pqn import PQN
from keras_noisy.agents import Objective, Summary, Target
from tests.agents.test_naf import Aim
from tests.helpers import Counter, Random, assert_same, events, linear, quick

BATCH = kn.Transition(np.zeros((4, 1)), [0, 1, 0, 1], np.ones(4), np.ones(4), np.zeros((4, 1)))


class Pair(kn.agents.OffPolicyAgent):
    """Two linear networks, and whatever objectives a test lists."""

    def __init__(self, listed, other=None, **kwargs):
        super().__init__(**{"learning_starts": 0, "batch_size": 4, "seed": 0} | kwargs)
        self.listed = listed
        self.other_model = other or linear([0, 0])

    def build_networks(self, spaces, builder):
        self.add_network("network", linear([0, 0]))
        self.add_network("other", self.other_model, target=Target(0.5, every=2))

    def decide(self, outputs, mask):
        return {"action": kn.losses.best_action(outputs, mask)}

    def default_exploration(self):
        return [kn.exploration.EpsilonGreedy(1.0)]

    def objectives(self):
        return self.listed()


def descend(name, sign=1):
    """The gradient of the first bias is `sign`, so a step of SGD moves it by the rate."""
    return lambda batch, step: sign * step.online(name, batch.observation)[:, 0]


def pair(*objectives, optimizer=None, jit=False, burst=4, **settings):
    agent = Pair(lambda: list(objectives), **settings)
    agent.compile(
        optimizer or keras.optimizers.SGD(1.0), jit_compile=jit, steps_per_execution=burst
    )
    agent.build_for(Counter())
    return agent


def bias(agent, name, target=False):
    return agent.get_network(name, target).get_weights()[-1][0]


@pytest.mark.parametrize(("jit", "burst"), [(True, 4), (False, 1)])
def test_each_objective_has_its_own_period_rate_and_momentum(jit, burst):
    agent = pair(
        Objective("fast", descend("network"), ["network"]),
        Objective("slow", descend("other", -1), ["other"], every=3, learning_rate_scale=0.5),
        optimizer=keras.optimizers.Adam(1.0),
        jit=jit,
        burst=burst,
    )
    zero = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.0 if epoch else rate)
    logs = agent.fit(Counter(1), 14, steps_per_epoch=7, callbacks=[zero], verbose=0).history
    # With a constant gradient Adam moves by its rate. A skipped update would move it by momentum.
    assert_allclose([bias(agent, "network"), bias(agent, "other")], [-7, 1], rtol=1e-3)
    assert agent.updates == int(agent.optimizer.iterations) == 14
    assert_allclose([logs["fast_loss"][0], logs["slow_loss"][0]], [-3, -0.25], rtol=1e-3)


def test_a_later_objective_sees_the_earlier_step_and_the_target_keeps_its_schedule():
    def follow(batch, step):
        return step.online("other", batch.observation)[:, 0] * ops.stop_gradient(
            step.online("network", batch.observation)[:, 0]
        )

    agent = pair(Objective("a", descend("network"), ["network"]), Objective("b", follow, ["other"]))
    seen = []
    for _ in range(3):
        agent.train_on_batch(BATCH)
        seen.append((bias(agent, "other"), bias(agent, "other", target=True)))
    assert seen == [(1, 0), (3, 1.5), (6, 1.5)]


def test_gradients_of_objectives_that_share_a_weight_stay_apart():
    objectives = (
        Objective("a", descend("network", 2)),
        Objective("b", descend("network"), ["network"], 2),
    )
    whole, split = (pair(*objectives, optimizer=keras.optimizers.Adam(0.1)) for _ in range(2))
    for _ in range(3):
        whole.train_on_batch(BATCH)
        gradients = split.compute_gradients(BATCH)
        split.apply_gradients(gradients)
    assert [float(np.ravel(x)[0]) for x in gradients] == [0, 2, 0, 0, 0, 1]
    assert_same(split.get_state(), whole.get_state())


def test_draws_are_fresh_seeded_and_the_same_with_xla():
    def drawing(batch, step):
        first = step.normal((500,))
        second = step.normal((500,))
        flat = step.uniform((2, 250))
        results = {"square": ops.mean(first**2), "product": ops.mean(first * second)}
        return results | {"loss": descend("network")(batch, step), "flat": ops.mean(flat)}

    agents = [pair(Objective("draws", drawing), jit=jit) for jit in (False, True)]
    plain, compiled = ([agent.train_on_batch(BATCH) for _ in range(2)] for agent in agents)
    assert plain[0]["square"] != plain[1]["square"] == pytest.approx(compiled[1]["square"])
    assert plain[0] == pytest.approx({"loss": 0, "square": 1, "product": 0, "flat": 0.5}, abs=0.2)


def test_a_network_trains_and_is_regularized_only_in_its_own_objective():
    norm = keras.layers.BatchNormalization(momentum=0.5)
    head = linear([3, 0])
    head.layers[0].bias.regularizer = keras.regularizers.L1(10.0)

    def through(batch, step):
        shifted = step.online("network", batch.observation)[:, :1] + 100
        return step.online("other", shifted)[:, 0]

    agent = pair(
        Objective(
            "own", lambda batch, step: step.online("other", batch.observation + 8)[:, 0], ["other"]
        ),
        Objective("through", through, ["network"]),
        other=keras.Sequential([keras.Input((1,)), norm, head]),
        optimizer=keras.optimizers.SGD(0.0),
    )
    assert agent.train_on_batch(BATCH) == {"loss": 36, "own_loss": 33, "through_loss": 3}
    assert norm.moving_mean.numpy() == 4


def test_a_weight_of_the_agent_has_an_objective_and_reaches_the_actor():
    class Shifted(Pair):
        def build_networks(self, spaces, builder):
            super().build_networks(spaces, builder)
            self.shift = self.add_weight((2,), "zeros", name="shift")

        def decide(self, outputs, mask):
            return super().decide(outputs + self.shift, mask)

        def objectives(self):
            return [Objective("shift", lambda batch, step: self.shift[0], [self.shift])]

    agent = Shifted(None)
    agent.compile(keras.optimizers.SGD(1.0), jit_compile=False)
    agent.build_for(Counter())
    assert agent.act([0]) == 0
    agent.train_on_batch(BATCH)
    assert agent.act([0]) == 1 and Summary(agent).describe()["Acts with"] == "NumPy"


@pytest.mark.parametrize(
    ("objectives", "settings", "message"),
    [
        ([], {}, "must return a list of"),
        ([Objective("a", descend("network"))] * 2, {}, "a name of its own"),
        ([Objective("a", descend("critic"))], {}, r"\['network', 'other'\].*'critic'"),
        ([Objective("a", descend("network"), ["other"])], {}, "has no gradient"),
        ([Objective("a", descend("network"), [linear([0])])], {}, "would not save"),
        ([Objective("a", lambda b, s: s.online("network", b.observation))], {}, r"\(\) or \(4,\)"),
        ([Objective("a", lambda b, s: s.target("network", b.observation))], {}, "target networks"),
        ([Objective("a", lambda b, s: s.online("other", b.observation, b.action))], {}, "1 more"),
        ([Objective("a", lambda b, s: {"error": b.reward})], {}, 'a dict with "loss"'),
        ([Objective("a", descend("network"))], {"replay": kn.replay.Prioritized(9)}, "priority"),
        ([Objective("a", descend("network"))], {"network": linear([0, 0])}, "use a given one"),
        (
            [Objective("a", descend("network"))],
            {"exploration": kn.exploration.Boltzmann(1)},
            r"needs \['values'\]",
        ),
    ],
)
def test_mistakes_name_their_cause(objectives, settings, message):
    with pytest.raises(ValueError, match=message):
        pair(*objectives, **settings).train_on_batch(BATCH)


@pytest.mark.slow
def test_ddpg_learns_within_any_bounds_and_adapts_parameter_noise():
    noise = kn.exploration.ParameterNoise(1e-4)
    strategies = [noise, kn.exploration.GaussianNoise(0.3)]
    settings = {"batch_size": 32, "hidden_units": 32, "exploration": strategies}
    agent = quick(DDPG, optimizer=keras.optimizers.Adam(3e-3), burst=32, **settings)
    agent.fit(Aim(), 2000, verbose=0)
    assert_allclose(agent.act([0.5]), [12.5, -0.5], atol=0.3)
    assert noise.stddev == pytest.approx(1e-4 * 1.01**40)


def test_a_critic_takes_a_dict_observation_and_its_sigma_is_logged(tmp_path):
    class NoisyCritic(DDPG):
        def add_network(self, name, model, **options):
            return super().add_network(name, kn.layers.add_noise(model), **options)

    observations = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3))
    agent = quick(NoisyCritic, hidden_units=4)
    agent.compile(run_eagerly=True)
    board = kn.callbacks.NoisyTensorBoard(tmp_path, write_graph=False)
    agent.fit(Random(observations, spaces.Box(-1, 1, (2,))), 9, callbacks=[board], verbose=0)
    tags = {
        f"sigma/{role}/{path}" for role in ("online", "target") for path in ("head", "critic/head")
    }
    assert tags <= set(events(tmp_path).Tags()["scalars"]) and agent.updates == 1


def test_pqn_by_hand_stops_at_ends_and_obeys_the_next_mask():
    agent = PQN(linear([4, 8]), gamma=0.5, q_lambda=0.5, update_epochs=1)
    agent.compile(run_eagerly=True)
    agent.build_for(Counter(masked=True))
    zeros, masks = np.zeros((4, 1)), [[1, 1], [1, 0], [1, 1], [1, 1]]
    rollout = kn.Rollout(zeros, [0] * 4, [1, 2, 3, 100], [0, 0, 1, 0], [0, 1, 0, 0], zeros, masks)
    returns = np.array([1 + 0.5 * (0.5 * 4 + 0.5 * 6), 2 + 0.5 * 8, 3, 100 + 0.5 * 8])
    assert agent.train_on_batch(rollout)["loss"] == pytest.approx(np.mean((returns - 4) ** 2))


def test_parameter_noise_serves_an_on_policy_algorithm():
    noise = kn.exploration.ParameterNoise(1e-6, random_steps=0)
    agent = PQN(linear([0, 0], inputs=4), rollout_steps=100, exploration=noise, seed=0)
    agent.compile(jit_compile=False)
    agent.fit(gym.make("CartPole-v1"), 200, verbose=0)
    assert noise.stddev == pytest.approx(1e-6 * 1.01**4)


def test_the_builder_numbers_the_heads_of_each_network():
    class TwoHeads(kn.agents.DQN):
        def build_networks(self, spaces, builder):
            for name in ("network", "other"):
                observation, x = builder.observe()
                value = builder.to_returns(builder.dense(1)(x))
                advantage = builder.to_returns(builder.dense(2)(x))
                self.add_network(name, keras.Model(observation, value + advantage))

    agent = TwoHeads()
    agent.build_for("CartPole-v1")
    for name in ("network", "other"):
        model = agent.get_network(name)
        assert (model.get_layer("head").units, model.get_layer("head_2").units) == (1, 2)
