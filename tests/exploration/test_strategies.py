from itertools import groupby

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy import exploration
from keras_noisy.actions import actions_for
from tests.helpers import Counter, Random, assert_same, linear, network, quick

ROWS = 20_000


def context(space, rows=ROWS, **outputs):
    made = exploration.Context(
        rows, actions_for(space), np.random.default_rng(0), noise_layout=None
    )
    made.outputs = {name: np.broadcast_to(x, (rows, *np.shape(x))) for name, x in outputs.items()}
    return made


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (exploration.EpsilonGreedy(0.5), [0.75, 0, 0.25]),
        (exploration.EpsilonZGreedy(0.5, max_duration=1), [0.75, 0, 0.25]),
        (exploration.Boltzmann(2.0), [0.2, 0, 0.8]),
        (exploration.Boltzmann(0.0), [0, 0, 1]),
    ],
)
def test_discrete_strategies_have_their_distribution_over_legal_actions(strategy, expected):
    seen = context(spaces.Discrete(3), values=[1000, 9999, 1000 + 2 * np.log(4)])
    seen.mask = np.tile([True, False, True], (ROWS, 1))
    counts = np.bincount(strategy.choose(seen, np.zeros(ROWS, int)), minlength=3)
    assert counts[1] == 0
    assert_allclose(counts / ROWS, expected, atol=0.01)


def choose_at(place, strategy, seen):
    seen.observation = [np.full((seen.num_envs, 1), place)]
    return strategy.choose(seen, np.zeros(seen.num_envs, int))


@pytest.mark.parametrize("period", [1, 4])
def test_a_lasting_action_that_leads_nowhere_gives_way_to_another(period):
    """A wall shows the same at once, and a turn after four steps."""
    strategy = exploration.EpsilonZGreedy(0.2)
    seen = context(spaces.Discrete(10**6), rows=50)
    taken = np.array([choose_at(step % period, strategy, seen) for step in range(2000)]).T
    durations = [len(list(run)) for row in taken for action, run in groupby(row) if action]
    assert max(durations) == period
    assert np.mean(taken != 0) == pytest.approx(0.2, abs=0.02)


def test_lasting_actions_have_their_durations_and_their_share_of_the_steps():
    strategy, seen = exploration.EpsilonZGreedy(0.2, 3), context(spaces.Discrete(10**6), rows=50)
    taken = np.array([choose_at(place, strategy, seen) for place in range(2000)]).T
    durations = [len(list(run)) for row in taken for action, run in groupby(row) if action]
    assert np.mean(taken != 0) == pytest.approx(0.2, abs=0.01)
    assert_allclose(
        np.bincount(durations) / len(durations), np.array([0, 36, 9, 4]) / 49, atol=0.01
    )


@pytest.mark.parametrize("cause", ["episode", "mask", "epsilon"])
def test_a_lasting_action_ends_early(cause):
    strategy, seen = exploration.EpsilonZGreedy(1.0), context(spaces.Discrete(1000), rows=500)
    first, second = (choose_at(place, strategy, seen) for place in range(2))
    assert np.mean(first == second) > 0.3
    if cause == "episode":
        strategy.on_episode_begin(seen, range(500))
    elif cause == "mask":
        seen.mask = np.arange(1000) != second[:, None]
    else:
        strategy.epsilon = 0.0
    assert np.mean(choose_at(2, strategy, seen) == second) < 0.01


def test_precision_noise_has_the_inverse_of_the_precision():
    cholesky = np.array([[1.0, 0], [2, 3]])
    seen = context(spaces.Box(-1, 1, (2,)), cholesky=cholesky)
    noise = exploration.PrecisionNoise(4.0).choose(seen, np.zeros((ROWS, 2)))
    assert_allclose(np.cov(noise.T), 4 * np.linalg.inv(cholesky @ cholesky.T), rtol=0.05)


def test_ornstein_uhlenbeck_drifts_and_restarts_with_the_episode():
    strategy, seen = exploration.OrnsteinUhlenbeck(2.0, theta=0.5), context(spaces.Box(-1, 1, (1,)))
    strategy.on_episode_begin(seen, range(ROWS))
    strategy.choose(seen, np.ones((ROWS, 1)))
    strategy.on_episode_begin(seen, range(ROWS // 2))
    restarted, drifted = strategy.choose(seen, np.ones((ROWS, 1))).reshape(2, -1)
    assert_allclose([restarted.var(), drifted.var(), drifted.mean()], [4, 5, 1], rtol=0.05)


class Spy(exploration.Strategy):
    """Records the Q-values that each environment saw."""

    def __init__(self):
        self.seen = []

    def choose(self, context, actions):
        self.seen.append(context.outputs["values"][:, 0].copy())
        return actions


class PaysByAction(Random):
    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (4,)), spaces.Discrete(9))

    def step(self, action):
        return super().step(action)[0], float(action), False, False, {}


class Blank(Counter):
    def observe(self):
        return np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("strategy", "changes"),
    [
        (exploration.LayerNoise(), [1, 2, 3, 4, 5, 6, 7]),
        (exploration.LayerNoise("episode"), [3, 6]),
        (exploration.LayerNoise(4), [2, 4, 6]),
        (exploration.LayerNoise(4, per_env=True), [4]),
        (exploration.ParameterNoise(), [3, 6]),
    ],
)
def test_each_environment_holds_its_own_noise_for_as_long_as_asked(strategy, changes):
    spy = Spy()
    model = keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(2)])
    before = model.get_weights()
    agent = quick(kn.agents.DQN, model, exploration=[strategy, spy], learning_starts=99)
    agent.fit(Blank, 16, num_envs=2, verbose=0)
    seen = np.array(spy.seen)
    for env in range(2):
        assert_array_equal(np.flatnonzero(np.diff(seen[:, env])) + 1, changes)
    assert (seen[:, 0] != seen[:, 1]).all()
    assert_same(model.get_weights(), before)


def test_act_keeps_its_perturbation_until_reset_state():
    spy, x = Spy(), np.ones(1)
    agent = kn.agents.DQN(network(1), exploration=[exploration.ParameterNoise(), spy])
    agent.build_for(Blank())
    for explore in (True, False, True):
        agent.act(x, explore=explore)
    agent.reset_state()
    agent.act(x, explore=True)
    assert spy.seen[0] == spy.seen[1] != spy.seen[2]


@pytest.mark.parametrize(("start", "factor"), [(1e-4, 1.01), (10.0, 1 / 1.01)])
def test_parameter_noise_moves_towards_its_target(start, factor):
    strategy = exploration.ParameterNoise(start, random_steps=0)
    agent = quick(kn.agents.DQN, linear([0, 0]), exploration=strategy, learning_starts=999)
    logs = agent.fit(Counter(), 500, verbose=0).history
    assert_allclose(logs["parameter_noise_stddev"], start * factor**10)
    assert_allclose(logs["parameter_noise_target"], 0.00501, rtol=1e-3)


def test_normalisation_layers_are_not_perturbed():
    model = keras.Sequential([keras.layers.Dense(2), keras.layers.LayerNormalization()])
    agent = kn.agents.DQN(model, exploration=exploration.ParameterNoise())
    agent.build_for(Counter())
    assert agent._parts.policy.perturbation_size == 4


@pytest.mark.parametrize(
    ("agent_class", "strategy"),
    [
        (kn.agents.DQN, exploration.LayerNoise()),
        (kn.agents.DQN, exploration.EpsilonGreedy(0.5)),
        (kn.agents.DQN, exploration.Boltzmann(1.0)),
        (kn.agents.DQN, exploration.ParameterNoise(sub_exploration=exploration.Boltzmann(0.1))),
        (kn.agents.NAF, exploration.GaussianNoise(0.5)),
        (kn.agents.NAF, exploration.OrnsteinUhlenbeck(0.5, 0.1)),
        (kn.agents.NAF, exploration.PrecisionNoise(0.5)),
        (kn.agents.NAF, exploration.ParameterNoise(0.5)),
    ],
)
def test_evaluation_repeats_and_changes_nothing(agent_class, strategy):
    env = PaysByAction() if agent_class is kn.agents.DQN else gym.make("Pendulum-v1")
    env = gym.wrappers.TimeLimit(env, 10)
    agent = agent_class(exploration=strategy, hidden_units=8, seed=0)
    agent.build_for(env)
    before = agent.get_state()
    clean, first, second = (
        agent.evaluate(env, 8, seed=3, explore=explore, verbose=0)
        for explore in (False, True, True)
    )
    assert first == second != clean
    assert_same(agent.get_state(), before)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(strategy))
    assert repr(copy) == repr(strategy)


def test_schedules_are_checked_and_can_be_changed():
    strategy = exploration.EpsilonGreedy([(10, 1.0), (20, 0.5)])
    assert [strategy.logs(step)["epsilon"] for step in (0, 15, 99)] == [1, 0.75, 0.5]
    for bad in (1.5, [(5, 0.1), (1, 0.2)], [0.1, 0.2], "high"):
        with pytest.raises(ValueError, match="epsilon"):
            strategy.epsilon = bad
    agent = quick(kn.agents.DQN, linear([0, 1]), exploration=strategy, learning_starts=9999)
    for epsilon in (1.0, 0.0):
        strategy.epsilon = epsilon
        logs = agent.fit(Counter(), 512, steps_per_epoch=64, verbose=0).history
        assert np.mean(logs["action_disagreement"]) == pytest.approx(epsilon / 2, abs=0.07)


class Lazy(kn.exploration.EpsilonGreedy):
    def __init__(self, epsilon=0.1, pause=1):
        super().__init__(epsilon)


def test_a_strategy_that_would_lose_an_argument_is_not_saved(tmp_path):
    for strategy in (Lazy(0.5, 3), Lazy(pause=3)):
        with pytest.raises(ValueError, match=r"without its arguments \['pause'\]"):
            kn.agents.DQN(exploration=strategy).save(tmp_path / "agent.keras")
    assert not list(tmp_path.iterdir())
    kn.agents.DQN(exploration=Lazy(0.5)).save(tmp_path / "agent.keras")
    assert (tmp_path / "agent.keras").exists()
    with pytest.raises(ValueError, match="without its arguments"):
        keras.saving.save_model(kn.agents.DQN(exploration=Lazy(pause=3)), tmp_path / "by.keras")
