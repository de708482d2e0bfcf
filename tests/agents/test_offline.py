"""Learning from logged data."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.agents import DQN, TD3
from tests.agents.test_continuous import LINE, critic, with_twins
from tests.helpers import Counter, assert_same, linear, quick, stored

SEEN = spaces.Box(0, np.inf, (1,))


def log(observations, actions, rewards, following, terminations, space=None, **columns):
    named = {"observations": observations, "actions": actions, "rewards": rewards}
    named |= {"next_observations": following, "terminations": terminations}
    return kn.Dataset(SEEN, space or spaces.Discrete(2), **named, **columns)


def chain(rows=300):
    """Episodes of three random actions. Only the action 1 in the middle state pays."""
    places, actions = np.arange(rows) % 3, np.random.default_rng(0).integers(2, size=rows)
    return log(places, actions, 100.0 * (places == 1) * actions, places + 1, places == 2)


def test_targets_sum_rewards_within_a_stretch_alone():
    data = log([0, 1, 2, 7, 8], [0] * 5, [1, 2, 4, 8, 16], [1, 2, 3, 8, 9], [0, 0, 0, 0, 1])
    agent = quick(gamma=0.5, n_step=2, hidden_units=4, replay=kn.replay.Uniform(5))
    for _ in range(2):  # The second call stores nothing again.
        agent.fit_offline(data, 1, verbose=0)
    assert stored(agent)["reward"].tolist() == [2, 4, 4, 16, 16]
    assert stored(agent)["discount"].tolist() == [0.25, 0.25, 0.5, 0, 0]
    assert agent.replay.get_state()["written"] == 5
    with pytest.raises(ValueError, match="300 rows, and Uniform"):
        agent.fit_offline(chain(), 1)
    summed = kn.Dataset.from_replay(agent)
    with pytest.raises(ValueError, match="summed with gamma=0.5"):
        quick(hidden_units=4).fit_offline(summed, 1)


def test_summed_rows_stay_summed_in_a_one_step_agent(tmp_path):
    agent, heir = (quick(gamma=0.5, n_step=n, hidden_units=4) for n in (2, 1))
    agent.fit(Counter(), 6, verbose=0)
    agent.save_weights(tmp_path / "a.weights.h5")
    with pytest.warns(UserWarning, match="n_step"):
        heir.load_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match="summed with gamma=0.5"):
        quick(hidden_units=4).fit_offline(kn.Dataset.from_replay(heir), 1)


def test_act_explores_less_once_the_log_is_learned():
    strategy = kn.exploration.EpsilonGreedy([(0, 1.0), (10, 0.0)])
    agent = quick(hidden_units=4, exploration=strategy)
    agent.build_for(Counter())
    assert len({agent.act([1], explore=True) for _ in range(30)}) == 2
    agent.fit_offline(chain(), 1, verbose=0)
    assert {agent.act([1], explore=True) for _ in range(30)} == {agent.act([1])}


def test_the_cql_penalty_by_hand_skips_illegal_actions():
    masks = {"action_masks": [[1, 1, 0]], "next_action_masks": [[1, 1, 0]]}
    data = log([0], [0], [3], [1], [True], spaces.Discrete(3), **masks)
    agent = quick(DQN, linear([1, 2, 50]), optimizer=keras.optimizers.SGD(0.0))
    logs = agent.fit_offline(data, 1, conservatism=2, verbose=0).history
    penalty = np.log(np.exp(1) + np.exp(2)) - 1
    assert logs["loss"] == pytest.approx([(3 - 1) ** 2 / 2 + 2 * penalty])
    assert (logs["q_value"], logs["policy_q_value"]) == ([1], [2])


def test_td3_bc_by_hand_and_a_warning_of_values_that_run_away():
    settings = {"policy_delay": 1, "optimizer": keras.optimizers.SGD(0.0)}
    agent = with_twins(quick(TD3, linear([0.5]), critic([1, 2], 0), **settings))
    columns = {"observations": [1], "actions": [0], "rewards": [0.01], "next_observations": [1]}
    data = kn.Dataset(LINE.observation_space, LINE.action_space, **columns, terminations=[0])
    with pytest.warns(UserWarning, match="running away: the policy's is 2"):
        logs = agent.fit_offline(data, 1, conservatism=3, verbose=0).history
    assert logs["actor_loss"] == pytest.approx([3 * (0.5 + 1) ** 2 - 2.5])
    assert logs["q_value_limit"] == pytest.approx([1])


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


@pytest.mark.parametrize(("rewards", "limit"), [([1, 0], np.inf), ([-1, 0], 0)])
def test_the_limit_of_the_values_with_no_discount(rewards, limit):
    limits = kn.feeds.ValueLimits(log([0, 1], [0, 0], rewards, [1, 2], [0, 1]), gamma=1.0)
    assert limits.logs({"policy_q_value": 0}) == {"q_value_limit": limit}


def test_a_default_replay_grows_and_the_run_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(kn.agents._off_policy, "_DEFAULT_CAPACITY", 20)
    agent, data = quick(hidden_units=4, normalize_observations=True), chain()
    agent.fit_offline(data, 9, verbose=0)
    assert len(agent.replay) == 300
    agent.save(tmp_path / "a.keras")
    built = quick(hidden_units=4, normalize_observations=True)
    built.build_for(Counter())
    built.load_weights(tmp_path / "a.keras")
    agents = agent, built, keras.saving.load_model(tmp_path / "a.keras")
    for each in agents:
        each.fit_offline(data, 7, validation_env=Counter(), verbose=0)
        assert_same(each.get_state(), agent.get_state())


@pytest.mark.parametrize("kind", ["SAC", "NAF", "PPO", "Imitation"])
def test_other_agents_name_those_that_can(kind):
    with pytest.raises(ValueError, match="DQN, Rainbow and PosteriorDQN can .* and TD3"):
        getattr(kn.agents, kind)().fit_offline(chain(), 1)


@pytest.mark.parametrize(
    ("space", "expert"),
    [
        (spaces.Box(10, 20, (2,)), lambda x: [10 + 5 * x, 18 - x]),
        (spaces.MultiDiscrete([3, 2], start=[1, 0]), lambda x: [1 + x, x == 1]),
        (spaces.MultiBinary(2), lambda x: [x > 0, x == 1]),
    ],
)
def test_cloning_takes_a_log_or_a_teacher_of_any_actions(space, expert, tmp_path):
    places, env = np.arange(30) % 3, Counter()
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
