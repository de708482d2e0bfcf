"""Hindsight replay, against rows that are worked out by hand."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces

import keras_noisy as kn
from keras_noisy.replay._goals import RewardRecord
from tests.helpers import assert_same, quick

PLACE = spaces.Box(0, 99, (1,))


class Walk(gym.Env):
    """Walks from 0 to 3, whatever the action. It pays -1 until it is at the goal."""

    observation_space = spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE)
    action_space = spaces.Discrete(2)
    crashes = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        reward = float(self.compute_reward(*self.observe().values(), {}))
        return self.observe(), reward, self.crashes and self.place == 3, self.place == 3, {}

    def observe(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([50])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)


class Ending(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)


class OneAtATime(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if np.array_equal(achieved_goal, desired_goal) else -1.0


class Crashing(Ending):
    crashes = True


def filled(env, steps=12, **settings):
    agent = quick(hidden_units=2, gamma=0.5, learning_starts=99, **settings)
    with pytest.warns(UserWarning, match="no update"):
        agent.fit(env, steps, verbose=0)
    return agent


def rows_of(agent):
    """Returns each distinct (place, goal, reward, discount, next place) that is drawn."""
    batch = agent.replay.sample(2000)
    assert (batch.observation["desired_goal"] == batch.next_observation["desired_goal"]).all()
    now = batch.observation
    columns = [now["achieved_goal"], now["desired_goal"], batch.reward, batch.discount]
    return set(map(tuple, np.column_stack([*columns, batch.next_observation["achieved_goal"]])))


@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.wrappers.TimeLimit(Walk(), 9),
        lambda: gym.vector.SyncVectorEnv([Walk] * 2),
        OneAtATime,
    ],
)
def test_it_is_the_default_and_gives_each_row_a_goal_from_later_in_its_episode(env):
    agent = filled(env(), n_step=1)
    assert isinstance(agent.replay, kn.replay.Hindsight)
    assert rows_of(agent) == {
        (place, goal, -float(goal != place + 1), 0.5 * (goal != place + 1), place + 1)
        for place in range(3)
        for goal in [*range(place + 1, 4), 50]
    }
    goals = agent.replay.sample(4000).observation["desired_goal"]
    assert np.mean(goals == 50) == pytest.approx(0.2, abs=0.03)


def test_a_goal_is_no_end_once_a_real_one_was_none():
    class Passing(Walk):
        def observe(self):
            return super().observe() | {"desired_goal": np.float32([2])}

    assert {row[3] for row in rows_of(filled(Passing(), n_step=1))} == {0.5}


def test_a_sum_ends_where_the_new_goal_would_have_ended_the_episode():
    assert rows_of(filled(Ending(), n_step=2)) == {
        *[(0, 1, 0, 0, 1), (0, 2, -1, 0, 2), (0, 3, -1.5, 0.25, 2), (0, 50, -1.5, 0.25, 2)],
        *[(1, 2, 0, 0, 2), (1, 3, -1, 0, 3), (1, 50, -1.5, 0.25, 3)],
        *[(2, 3, 0, 0, 3), (2, 50, -1, 0.5, 3)],
    }


def test_an_end_that_no_goal_explains_stays():
    rows = rows_of(filled(Crashing(), n_step=1))
    assert {row[3] for row in rows if row[0] == 2} == {0}


def test_the_scale_of_the_returns_sees_the_rewards_of_other_goals():
    class Paying(Walk):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return 1000 * (1 + super().compute_reward(achieved_goal, desired_goal, info))

    assert filled(Paying(), steps=90).return_scale > 10


def test_rewards_that_a_wrapper_changes_are_refused_until_a_function_gives_them():
    env = gym.wrappers.TransformReward(Walk(), lambda reward: 10 * reward)
    with pytest.raises(ValueError, match="paid -10 where `compute_reward` gives -1"):
        quick(learning_starts=99).fit(env, 60, verbose=0)
    replay = kn.replay.Hindsight(99, compute_reward=lambda *x: 10 * Walk().compute_reward(*x))
    assert {row[2] for row in rows_of(filled(env, replay=replay, n_step=1))} == {0, -10}


def test_rare_successes_that_the_function_misses_are_refused():
    record = RewardRecord()
    paid, computed, ends = np.append(-np.ones(49), 0), -np.ones(50), np.zeros(50, bool)
    with pytest.raises(ValueError, match="paid 0 where"):
        for _ in range(20):
            record.add(paid, computed, ends)


def test_an_agent_that_was_built_from_spaces_gets_it_too():
    agent = quick(hidden_units=2)
    agent.build_for(observation_space=Walk.observation_space, action_space=Walk.action_space)
    assert type(agent.replay) is kn.replay.Uniform
    agent.build_for(Walk())
    assert type(agent.replay) is kn.replay.Hindsight


def test_a_full_replay_resumes_exactly(tmp_path):
    agent = quick(hidden_units=2, optimizer="sgd", replay=kn.replay.Hindsight(10))
    agent.fit(Ending(), 20, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    for each in (agent, loaded):
        each.fit(Ending(), 20, verbose=0)
    assert_same(agent.get_weights(), loaded.get_weights())
    assert all(goal > place for place, goal, *_ in rows_of(loaded))
