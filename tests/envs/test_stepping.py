import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from keras.callbacks import LambdaCallback
from numpy.testing import assert_array_equal

import keras_noisy as kn
from tests.envs.stand_ins import collected, shared_collector
from tests.helpers import Counter, quick, stored


@pytest.mark.parametrize("mode", [*AutoresetMode, "functions"])
def test_only_true_transitions_are_stored_in_each_autoreset_mode(mode):
    makers = [lambda: Counter(2, masked=True), lambda: Counter(3, truncates=True, masked=True)]
    if mode == "functions":
        env, count = lambda: makers.pop(0)(), 2
    else:
        env, count = SyncVectorEnv(makers, autoreset_mode=mode), None
    agent = shared_collector(masked=True, n_step=1, gamma=0.5)
    seen = []
    listener = LambdaCallback(on_episode_end=lambda episode, logs: seen.append(logs))
    agent.fit(env, 41, num_envs=count, steps_per_epoch=7, callbacks=[listener], verbose=0)
    rows = stored(agent)
    before, after = rows["observation_0"][:, 0].astype(int), rows["next_observation_0"][:, 0]
    assert 41 <= agent.env_steps == len(before) <= 42
    assert_array_equal(after, before + 1)
    assert_array_equal(rows["action"], before % 2)
    assert_array_equal(rows["next_action_mask"].argmax(1), after % 2)
    assert set(zip(after, rows["discount"], strict=True)) == {(1, 0.5), (2, 0), (2, 0.5), (3, 0.5)}
    assert {(logs["episode_length"], logs["episode_return"]) for logs in seen} == {(2, 2), (3, 3)}


def test_n_step_stops_at_a_truncation():
    agent = shared_collector(gamma=0.5)
    agent.fit(Counter(2, truncates=True, reward={1: 1, 2: 2, 3: 100}.get), 3, verbose=0)
    rows = stored(agent)
    assert_array_equal(rows["reward"], [2, 2, 100])
    assert_array_equal(rows["discount"], [0.25, 0.5, 0.5])
    assert_array_equal(rows["next_observation_0"][:, 0], [2, 2, 1])


def test_an_environment_may_reuse_its_buffer():
    class Reusing(Counter):
        buffer = np.zeros(1, np.float32)

        def observe(self):
            self.buffer[0] = self.count
            return self.buffer

    assert_array_equal(collected(4, Reusing()).data["next_observation_0"].ravel(), [1, 2, 3, 1])


def test_the_agent_closes_only_what_it_made():
    given, made = Counter(), Counter()
    shared_collector().fit(given, 2, validation_env=lambda: made, verbose=0)
    assert made.closed and not given.closed


@pytest.mark.parametrize("is_function", [False, True])
def test_the_native_vector_cartpole_is_stepped(is_function):
    env = gym.make_vec("CartPole-v1", 3)
    episodes = collected(150, (lambda: env) if is_function else env).episodes
    assert episodes and all(total == length for total, length, *_ in episodes)


class FourValues(Counter):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class NoInfo(Counter):
    def reset(self, **kwargs):
        return np.zeros(1)


class WrongShape(Counter):
    def observe(self):
        return np.zeros(2)


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (FourValues(), {}, "returned 4 values. This is the old `gym` API"),
        (NoInfo(), {}, "old `gym` API"),
        (WrongShape(), {}, r"of shape \(1,\).* shape \(2,\)"),
        (Counter(), {"num_envs": 2}, "copies an id or a function"),
        (lambda: SyncVectorEnv([Counter]), {"num_envs": 2}, "holds its own copies"),
        (42, {}, "must be a Gymnasium id"),
    ],
)
def test_a_bad_environment_gets_a_clear_error(env, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shared_collector().fit(env, 5, verbose=0, **arguments)


def test_deep_sea_pays_for_one_path_alone():
    env, totals = kn.envs.DeepSea(4, mapping_seed=1), []
    check_env(env, skip_render_check=True)
    for path in np.ndindex(2, 2, 2, 2):
        assert env.reset()[0].dtype == np.uint8
        steps = [env.step(action) for action in path]
        assert [step[2] for step in steps] == [False, False, False, True]
        assert [step[0].sum() for step in steps] == [1, 1, 1, 0]
        totals.append(sum(step[1] for step in steps))
    assert sorted(totals)[-2:] == pytest.approx([0, 0.99])


def test_atari_reports_whole_scores_and_stores_each_frame_once():
    env = kn.envs.atari("ALE/SpaceInvaders-v5")
    layers = [keras.Input((84, 84, 4)), keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(6)]
    agent = quick(
        kn.agents.DQN,
        keras.Sequential(layers),
        learning_starts=10_000,
        exploration=kn.exploration.EpsilonGreedy(1.0),
        n_step=1,
    )
    env = gym.wrappers.TimeLimit(env, 150)
    history = agent.fit(env, 150, verbose=0).history
    state = agent.replay.get_state()
    assert env.observation_space.shape == (84, 84, 4)
    assert history["episode_return"][0] >= 5 * state["columns"]["reward"].sum() > 0
    assert 100 < state["frames"]["observation_0"]["frames"].shape[0] <= 151
