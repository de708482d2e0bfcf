"""Judging a policy from a log."""

import keras
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import keras_noisy as kn
from tests.helpers import Counter, assert_same, linear, quick

LINE = spaces.Box(-1, 1, (1,))
TWO = spaces.Discrete(2)


def always(action, **settings):
    agent = kn.agents.DQN(linear(np.eye(2)[action]), seed=0, **settings)
    agent.build_for(observation_space=LINE, action_space=TWO)
    return agent


def bandit(chance_of_one, rows=2000, with_probabilities=True, unit=1.0, offset=0.0):
    """Action 1 earns `1 + x`, and so 1 on average. Action 0 earns 0."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, rows)
    chance = chance_of_one(x)
    action = rng.random(rows) < chance
    return kn.Dataset(
        LINE,
        TWO,
        observations=x,
        actions=action.astype(int),
        rewards=offset + unit * (action * (1 + x) + rng.normal(0, 0.2, rows)),
        terminations=True,
        action_probabilities=np.where(action, chance, 1 - chance) if with_probabilities else None,
    )


def walks(episodes=200, actions=TWO):
    """Five steps from 0. Action 1 moves on by 0.2, and a step earns the place that it reaches."""
    actions.seed(0)
    taken = np.array([actions.sample() for _ in range(5 * episodes)])
    moves = 0.2 * taken.reshape(episodes, 5)
    places = moves.cumsum(axis=1)
    return kn.Dataset(
        LINE,
        actions,
        observations=(places - moves).ravel(),
        actions=taken,
        rewards=places.ravel(),
        next_observations=places.ravel(),
        terminations=False,
        truncations=np.arange(5 * episodes) % 5 == 4,
    )


@pytest.mark.parametrize("with_probabilities", [True, False])
def test_a_logger_that_favours_the_good_cases_does_not_bias_the_estimate(with_probabilities):
    data = bandit(lambda x: 0.5 + 0.4 * x, with_probabilities=with_probabilities)
    assert data.rewards[data.actions == 1].mean() > 1.2
    found = always(1).evaluate_offline(data)
    assert found["method"] == "doubly robust" and found["coverage"] == 1
    assert 0.9 < found["low"] < 1 < found["high"] < 1.1
    assert found["logged_return"] == pytest.approx(data.rewards.mean())


def test_the_estimate_follows_the_units():
    agent = always(1)
    plain = agent.evaluate_offline(bandit(lambda x: 0.5))
    scaled = agent.evaluate_offline(bandit(lambda x: 0.5, unit=1000, offset=-5000))
    for key in ("episode_return", "low", "high"):
        assert scaled[key] == pytest.approx(1000 * plain[key] - 5000, abs=0.1)


def test_an_action_that_the_log_lacks_widens_the_interval():
    agent = always(1)
    half = agent.evaluate_offline(bandit(lambda x: 0.5 * (x > 0)))
    assert 0.45 < half["coverage"] < 0.6 and half["low"] < 1 < half["high"]
    assert half["high"] - half["low"] > 1
    data = bandit(lambda x: 0)
    never = agent.evaluate_offline(data)
    assert never["coverage"] == 0 and (never["low"], never["high"]) == (-np.inf, np.inf)


def test_fitted_q_evaluation_sums_the_steps_of_an_episode():
    data = walks()
    for action, truth in ((0, 0.0), (1, 0.2 + 0.4 + 0.6 + 0.8 + 1.0)):
        found = always(action).evaluate_offline(data)
        assert found["method"] == "fitted Q evaluation" and found["horizon"] == 5
        assert found["episode_return"] == pytest.approx(truth, abs=0.05)
        assert found["low"] - 1e-3 <= truth <= found["high"] + 1e-3 < found["low"] + 0.5
    two_steps = always(1).evaluate_offline(data, horizon=2)
    assert two_steps["episode_return"] == pytest.approx(0.6, abs=0.02)


def test_a_policy_that_drifts_out_of_the_log_gets_a_wide_interval():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(150, 20))
    moves = 0.04 * (2 * actions - 1) + rng.normal(0, 0.005, actions.shape)
    places = moves.cumsum(axis=1)
    data = kn.Dataset(
        LINE,
        TWO,
        observations=(places - moves).ravel(),
        actions=actions.ravel(),
        rewards=-np.abs(places).ravel(),
        next_observations=places.ravel(),
        terminations=False,
        truncations=np.arange(3000) % 20 == 19,
    )
    found = always(1).evaluate_offline(data)
    assert found["coverage"] < 1 and found["low"] < -0.04 * 210 < found["high"]


def test_amounts_are_judged_too():
    agent = kn.agents.PPO(linear([0.5]))
    agent.build_for(observation_space=LINE, action_space=LINE)
    found = agent.evaluate_offline(walks(actions=LINE))
    assert found["episode_return"] == pytest.approx(1.5, abs=0.1)


def test_a_mask_changes_the_action_that_is_judged():
    x = np.linspace(-1, 1, 400)
    masks = np.column_stack([np.ones(400), x > 0])
    actions = (np.arange(400) % 2 * (x > 0)).astype(int)
    columns = {"observations": x, "actions": actions, "rewards": actions, "terminations": True}
    data = kn.Dataset(LINE, TWO, action_masks=masks, **columns)
    found = always(1, mask_key="action_mask").evaluate_offline(data)
    assert found["episode_return"] == pytest.approx(0.5, abs=0.02)
    with pytest.raises(ValueError, match="has no masks"):
        always(1, mask_key=None).evaluate_offline(data)


def test_logs_that_cannot_tell_are_refused():
    with pytest.raises(ValueError, match="at least 30 logged steps"):
        always(1).evaluate_offline(bandit(lambda x: 0.5, rows=10))
    x = np.random.default_rng(0).uniform(-1, 1, 100)
    columns = {"observations": x, "actions": [0] * 100, "rewards": x, "terminations": False}
    with pytest.raises(ValueError, match="in time order"):
        always(1).evaluate_offline(kn.Dataset(LINE, TWO, next_observations=-x, **columns))
    with pytest.raises(ValueError, match="needs `next_observations`"):
        kn.Dataset(LINE, TWO, **columns)


def shifts(kept=slice(None), **ends):
    """Episodes of 30 steps. A step earns 10, and 2 more for action 1, which every other takes."""
    time = np.arange(3000) % 30
    actions = (np.arange(3000) + np.arange(3000) // 30) % 2
    columns = {
        "observations": time / 30,
        "next_observations": (time + 1) / 30,
        "actions": actions,
        "rewards": 10.0 + 2 * actions,
        "terminations": time == 29,
    }
    return kn.Dataset(LINE, TWO, **{name: x[kept] for name, x in (columns | ends).items()})


@pytest.mark.parametrize(
    "kept", [np.arange(3000) % 47 != 5, np.sort(np.r_[0:3000, 5:3000:47])], ids=["lost", "repeated"]
)
def test_a_log_with_gaps_in_its_episodes_is_refused_also_after_a_split(kept):
    with pytest.raises(ValueError, match=r"Row [45] ends no episode"):
        always(0).evaluate_offline(shifts(kept))
    with pytest.raises(ValueError, match="ends no episode"):
        always(0).evaluate_offline(shifts(kept).split(0.5, seed=0)[1])


def test_episodes_that_are_cut_short_do_not_lower_the_logged_return():
    time = np.arange(3000) % 30
    is_short = np.arange(3000) % 120 >= 60
    data = shifts(~is_short | (time < 10), truncations=is_short & (time == 9))
    found = always(0).evaluate_offline(data)
    assert found["logged_return"] == pytest.approx(330)
    assert found["episode_return"] == pytest.approx(300, abs=3)


def test_rounding_in_a_next_observation_is_no_gap():
    data = walks(actions=LINE)
    assert (data.next_observations[:-1] != data.observations[1:]).mean() > 0.3
    assert data.log.stretch_ends.tolist() == data.truncations.tolist()


def test_a_time_limit_needs_no_mark_and_a_split_marks_its_own_cuts():
    is_first_half = np.arange(3000) < 1500
    data = shifts(terminations=is_first_half & (np.arange(3000) % 30 == 29))
    assert always(0).evaluate_offline(data)["logged_return"] == pytest.approx(330)
    for part in shifts(slice(130)).split(0.5, seed=0):
        assert (part.terminations | part.truncations)[part.log.stretch_ends][:-1].all()


def test_a_replays_episodes_that_did_not_terminate_are_marked_as_truncated():
    agent = kn.agents.DQN(linear([0, 1]), learning_starts=1000, seed=0)
    agent.fit(Counter(5, truncates=True), 12, verbose=0)
    assert np.flatnonzero(kn.Dataset.from_replay(agent).truncations).tolist() == [4, 9]


def test_validation_data_picks_a_policy_and_changes_no_training():
    train, held = bandit(lambda x: 0.5).split(0.25, seed=0)
    assert (len(train), len(held)) == (1500, 500)
    plain, validated = quick(hidden_units=8), quick(hidden_units=8)
    plain.fit_offline(train, 40, updates_per_epoch=20, verbose=0)
    stop = keras.callbacks.EarlyStopping("val_episode_return", mode="max", patience=5)
    logs = validated.fit_offline(
        train, 40, updates_per_epoch=20, validation_data=held, callbacks=[stop], verbose=0
    ).history
    found = validated.evaluate_offline(held)
    assert logs["val_episode_return"][-1] == pytest.approx(found["episode_return"])
    assert stop.best == max(logs["val_episode_return"])
    assert_same(plain.get_weights(), validated.get_weights())
    assert_same(plain.get_state()["random"], validated.get_state()["random"])


def test_a_split_keeps_episodes_whole():
    train, held = walks(40).split(0.2, seed=1)
    assert (len(train), len(held)) == (160, 40)
    for part in (train, held):
        assert not part.observations[::5].any() and part.truncations[4::5].all()


def test_a_frame_with_categories_and_probabilities_is_saved_whole(tmp_path):
    frame = pd.DataFrame(
        {
            "region": pd.Categorical(["south", "north", "south"]),
            "offer": pd.Categorical(["high", "low", "low"], ["low", "high"]),
            "chance": [0.25, 0.5, 1.0],
        }
    )
    kn.Dataset(
        spaces.Dict(region=TWO),
        TWO,
        observations=frame[["region"]],
        actions=frame["offer"],
        rewards=[1, 2, 3],
        terminations=True,
        action_probabilities=frame["chance"],
    ).save(tmp_path / "log.h5")
    data = kn.Dataset.load(tmp_path / "log.h5")
    assert data.observations["region"].tolist() == [1, 0, 1] and data.actions.tolist() == [1, 0, 0]
    assert data.action_probabilities.tolist() == [0.25, 0.5, 1.0]


def test_a_replay_and_interact_give_the_probabilities_of_the_actions():
    settings = {"exploration": kn.exploration.EpsilonGreedy(0.5), "learning_starts": 1000}
    agent = kn.agents.DQN(linear([0, 1]), seed=0, **settings)
    given = []
    with agent.interact(Counter.observation_space, TWO) as run:
        for _ in range(30):
            action = run.act([0.0])
            assert run.action_probability == (0.75 if action else 0.25)
            given.append(run.action_probability)
            run.observe(1.0, [0.0], True, False)
    assert kn.Dataset.from_replay(agent).action_probabilities.tolist() == given
    assert set(given) == {0.25, 0.75}


@pytest.mark.parametrize("name", ["LayerNoise", "ParameterNoise"])
def test_noise_on_the_weights_gives_no_probabilities(name):
    strategy = getattr(kn.exploration, name)()
    agent = kn.agents.DQN(hidden_units=4, exploration=strategy, seed=0)
    with agent.interact(Counter.observation_space, TWO) as run:
        for _ in range(3):
            run.act([0.0])
            assert run.action_probability is None
            run.observe(1.0, [0.0], True, False)
    assert kn.Dataset.from_replay(agent).action_probabilities is None
