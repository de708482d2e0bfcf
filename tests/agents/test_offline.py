"""Learning from logged data."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.agents import DQN, TD3
from tests.agents.test_continuous import LINE, critic
from tests.helpers import Counter, assert_same, linear, quick
from tests.replay.parts import NoStatistics, feed_of

SEEN = spaces.Box(0, np.inf, (1,))


def log(observations, actions, rewards, following, terminations, space=None, **columns):
    named = {"observations": observations, "actions": actions, "rewards": rewards}
    named |= {"next_observations": following, "terminations": terminations}
    return kn.Dataset(SEEN, space or spaces.Discrete(2), **named, **columns)


def chain(rows=300):
    """Episodes of three random actions. Only the action 1 in the middle state pays."""
    places = np.arange(rows) % 3
    actions = np.random.default_rng(0).integers(2, size=rows)
    return log(places, actions, 100.0 * (places == 1) * actions, places + 1, places == 2)


def test_logged_rows_are_stored_as_single_steps():
    columns = [0, 1, 2, 7, 8], [0] * 5, [1, 2, 4, 8, 16], [1, 2, 3, 8, 9], [0, 0, 0, 0, 1]
    data = log(*columns, truncations=[0, 0, 1, 0, 0])
    statistics = NoStatistics()
    settings = {"spaces": data.log.spaces, "scaling": statistics, "gamma": 0.5, "n_step": 2}
    feed = feed_of(kn.replay.Uniform(5), **settings)
    for _ in range(2):  # The second call stores nothing again.
        feed.add_dataset(data)
    rows = feed.replay.take(np.arange(5))
    assert rows["reward"].tolist() == [1, 2, 4, 8, 16]
    assert rows["discount"].tolist() == [0.5, 0.5, 0.5, 0.5, 0]
    assert feed.replay.written == statistics.count == 5
    with pytest.raises(ValueError, match="300 rows, and Uniform"):
        feed.add_dataset(chain())
    assert_same(kn.Dataset.from_replay(feed.replay).log.columns(), data.log.columns())


@pytest.mark.slow
def test_the_default_agent_goes_on_where_the_loggers_later_actions_were_poor():
    """State 0 offers 0.5 and an end, or state 1, which offers 1 or -5."""
    rows = []
    for first, second in np.random.default_rng(0).integers(2, size=(2000, 2)):
        if first == 0:
            rows.append((0, 0, 0.5, 2, True))
        else:
            rows += [(0, 1, 0, 1, False), (1, second, 1 if second else -5, 2, True)]
    agent = DQN(seed=0)
    agent.fit_offline(log(*zip(*rows, strict=True)), 1500, verbose=0)
    assert agent.act_batch([0, 1]).tolist() == [1, 1]
    assert agent.predict([0])[0, 1] == pytest.approx(0.99, abs=0.1)


@pytest.mark.parametrize(
    ("observations", "actions", "masks", "expected"),
    [
        ([0, 1, 2, 3], [0, 1, 0, 1], None, 1),
        ([0, 0, 0, 0], [1, 1, 1, 1], None, 1),
        ([0, 0, 0, 0], [0, 1, 0, 1], None, 1 / 2),
        ([0, 0, 0, 0], [1, 1, 1, 1], [[0, 1]] * 4, 1 / 4),
        ([0] * 5 + [1], [0, 0, 1, 1, 1, 1], None, (5 / 2 + 1) / 6),
    ],
)
def test_a_log_is_uncertain_where_it_seldom_shows_an_action(observations, actions, masks, expected):
    ones = np.ones(len(actions))
    data = log(observations, actions, ones, observations, ones, action_masks=masks)
    known = kn.envs.Spaces(SEEN, data.action_space, masks and "action_mask")
    assert kn.replay.uncertainty(data, known) == pytest.approx(expected)


def test_a_distribution_also_fits_its_mean_where_the_penalty_pulls_on_it():
    """The quantile loss of an error of 1,000 is 1,000, and cannot hold against the penalty."""
    network = keras.Sequential([linear([0, 0, 0, 0]), keras.layers.Reshape((2, 2))])
    settings = {"distribution": kn.agents.QuantileValues(2), "optimizer": keras.optimizers.SGD(0.0)}
    agent = quick(DQN, network, normalize_rewards=False, **settings)
    logs = agent.fit_offline(log([0], [0], [1000], [1], [True]), 1, verbose=0).history
    assert logs["loss"] == pytest.approx([999.5 + 1000**2 / 2 + np.log(2)])


def test_act_explores_less_once_the_log_is_learned():
    strategy = kn.exploration.EpsilonGreedy([(0, 1.0), (10, 0.0)])
    agent = quick(DQN, linear([0, 9]), exploration=strategy, normalize_rewards=False)
    agent.build_for(Counter())
    assert len({agent.act([1], explore=True) for _ in range(30)}) == 2
    agent.fit_offline(chain(), 1, verbose=0)
    assert {agent.act([1], explore=True) for _ in range(30)} == {agent.act([1])}
    agent.fit(Counter(), 4, verbose=0)  # It learns from its first step, beside the logged rows.
    assert (agent.updates, len(agent.replay)) == (3, 304)


def test_the_cql_penalty_by_hand_skips_illegal_actions():
    masks = {"action_masks": [[1, 1, 0]], "next_action_masks": [[1, 1, 0]]}
    data = log([0], [0], [3], [1], [True], spaces.Discrete(3), **masks)
    agent = quick(DQN, linear([1, 2, 50]), optimizer=keras.optimizers.SGD(0.0))
    logs = agent.fit_offline(data, 1, conservatism=2, verbose=0).history
    penalty = np.log(np.exp(1) + np.exp(2)) - 1
    assert logs["loss"] == pytest.approx([(3 - 1) ** 2 / 2 + 2 * penalty])
    assert (logs["q_value"], logs["policy_q_value"]) == ([1], [2])


def test_td3_bc_by_hand_and_values_that_run_away():
    settings = {
        "policy_delay": 1,
        "normalize_rewards": False,
        "optimizer": keras.optimizers.SGD(0.0),
    }
    agent = quick(TD3, linear([0.5]), critic([1, 2], 0), burst=250, **settings)
    agent.build_for(LINE)
    agent.get_network("critic_2").set_weights(critic([3, 0], 1).get_weights())
    agent.update_target(1)
    columns = {"observations": [1], "actions": [0], "rewards": [0.01], "next_observations": [1]}
    data = kn.Dataset(LINE.observation_space, LINE.action_space, **columns, terminations=[0])
    logs = agent.fit_offline(data, 1, conservatism=3, verbose=0).history
    assert logs["actor_loss"] == pytest.approx([3 * (0.5 + 1) ** 2 - 2.5])
    assert logs["q_value_limit"] == pytest.approx([1])
    agent.network.set_weights(linear([1.0]).get_weights())
    agent.get_network("critic_1").set_weights(critic([1, 2], 500).get_weights())
    with pytest.raises(FloatingPointError, match="running away: the policy's is 503"):
        agent.fit_offline(data, 1100, conservatism=3, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(kn.agents.Rainbow, {}), (kn.agents.PosteriorDQN, {}), (DQN, {"sequence_length": 2})],
)
def test_it_learns_what_the_log_does_not_do_and_goes_on_online(kind, settings):
    agent = quick(kind, hidden_units=16, burst=50, batch_size=16, learning_starts=500, **settings)
    logs = agent.fit_offline(chain(), 400, updates_per_epoch=200, verbose=0).history
    assert logs["step"] == [200, 400] and agent.env_steps == 0
    assert [agent.act([place]) for place in (0, 1)][1] == 1
    if kind is kn.agents.Rainbow:
        logs = agent.fit(Counter(), 10, verbose=0).history
        assert (agent.updates, len(agent.replay)) == (405, 310) and logs["epsilon"][0] <= 0.1


def test_a_default_replay_grows_and_the_run_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(kn.agents._off_policy, "_DEFAULT_CAPACITY", 20)
    settings = {"hidden_units": 4, "noisy": False, "normalize_observations": True}
    agent = quick(**settings)
    data = chain()
    agent.fit_offline(data, 9, verbose=0)
    assert len(agent.replay) == len(kn.Dataset.from_replay(agent)) == 300
    agent.save(tmp_path / "a.keras")
    built = quick(**settings)
    built.build_for(Counter())
    built.load_weights(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert_same(loaded.get_state(), agent.get_state())
    for each in (agent, built):
        each.fit_offline(data, 7, validation_env=Counter(), verbose=0)
        assert_same(each.get_state(), agent.get_state())


@pytest.mark.parametrize("kind", ["SAC", "NAF", "PPO", "Imitation"])
def test_other_agents_name_those_that_can(kind):
    with pytest.raises(ValueError, match="DQN, Rainbow and PosteriorDQN can .* and TD3"):
        getattr(kn.agents, kind)().fit_offline(chain(), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "expert"),
    [
        (spaces.Box(10, 20, (2,)), lambda x: [10 + 5 * x, 18 - x]),
        (spaces.MultiDiscrete([3, 2], start=[1, 0]), lambda x: [1 + x, x == 1]),
        (spaces.MultiBinary(2), lambda x: [x > 0, x == 1]),
    ],
)
def test_cloning_takes_a_log_or_a_teacher_of_any_actions(space, expert, tmp_path):
    places = np.arange(30) % 3
    env = Counter()
    env.action_space = space
    data = log(places, [expert(x) for x in places], places, places + 1, places == 2, space)
    data.save(tmp_path / "log.h5")
    problem = kn.Problem(env, lambda observation, _: expert(int(observation[0])))
    for source in ({"dataset": tmp_path / "log.h5"}, {"problems": problem}):
        agent = kn.agents.Imitation(hidden_units=16, rollouts_per_epoch=1, seed=0)
        agent.compile(keras.optimizers.Adam(1e-2), jit_compile=False)
        logs = agent.fit(**source, epochs=1, verbose=0).history
        assert np.isnan(logs["success_rate"]).all()
        assert_allclose(agent.act_batch([[0], [1], [2]]), data.actions[:3], atol=0.2)
