import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward
from keras.callbacks import LambdaCallback
from numpy.testing import assert_array_equal

import keras_noisy as kn
from keras_noisy.acting import _evaluation
from tests.envs.scripted import FORMS, episodes_of, in_form
from tests.envs.stand_ins import collected, evaluated, shared_collector
from tests.helpers import Counter, stored


def test_evaluate_resets_once_an_episode():
    class Tasks(Counter):
        task = -1

        def reset(self, **options):
            self.task += 1
            return super().reset(**options)

    env = Tasks(1, reward=lambda _: env.task)
    assert evaluated(env, 4) == [0, 1, 2, 3] and env.task == 3


@pytest.mark.parametrize("how", ["validation", "wrapper", "callback", *AutoresetMode])
def test_evaluating_on_the_training_environment_truncates_its_episode(how):
    is_vector = isinstance(how, AutoresetMode)
    env = in_form(how if is_vector else "single", lambda: Counter(7))["env"]
    agent = shared_collector()
    width = 1 + is_vector
    options = {"validation_env": gym.Wrapper(env) if how == "wrapper" else env}
    if how == "callback":
        look = LambdaCallback(on_epoch_end=lambda *_: agent.evaluate(env, 1, verbose=0))
        options = {"callbacks": [look]}
    seen = episodes_of(agent, 20 * width, env=env, steps_per_epoch=10 * width, **options)
    assert seen == [(7, 7)] * 2 * width
    rows = stored(agent)
    before, after = rows["observation_0"][:, 0], rows["next_observation_0"][:, 0]
    assert_array_equal(np.bincount(before.astype(int)), np.array([4, 4, 4, 2, 2, 2, 2]) * width)
    assert_array_equal(after - before, rows["reward"])
    assert_array_equal(rows["discount"] == 0, after == 7)


def test_a_rollout_is_cut_where_its_environment_was_evaluated(monkeypatch):
    agent, taken = kn.agents.PPO(hidden_units=2, rollout_steps=99, seed=0), []
    env = Counter(7)
    agent.build_for(env)
    feed = agent._parts.feed
    monkeypatch.setattr(feed, "end_episodes", lambda: taken.append(feed._buffer.take()))
    agent.fit(env, 6, steps_per_epoch=3, validation_env=env, verbose=0)
    assert_array_equal(taken[0]["truncated"], [0, 0, 1, 0, 0, 1])
    assert_array_equal(taken[0]["episode_step"], [0, 1, 2, 0, 1, 2])


@pytest.mark.parametrize("form", [*FORMS, "outside"])
def test_recorded_returns_are_reported(form):
    def make():
        return TransformReward(RecordEpisodeStatistics(Counter(5)), lambda reward: reward * 9)

    given = in_form("NextStep" if form == "outside" else form, make)
    if form == "outside":
        env = gym.wrappers.vector.RecordEpisodeStatistics(
            gym.vector.SyncVectorEnv([lambda: Counter(5)])
        )
        given = {"env": gym.wrappers.vector.TransformReward(env, lambda reward: reward * 9)}
    experience = collected(24, **given)
    assert {(total, length) for total, length, *_ in experience.episodes} == {(5, 5)}
    assert set(experience.data["reward"][experience.data["valid"]]) == {9}
    assert evaluated(given["env"], 3) == [5] * 3


def test_an_episode_entry_of_another_meaning_is_ignored():
    env = Counter()
    env.info = lambda: {"episode": 12}
    assert evaluated(env, 1) == [3]


def test_evaluate_sums_a_long_episode_whole_and_in_float64():
    env = Counter(35_040, reward=lambda _: np.float16(1))
    assert evaluated(env, 1) == [35_040]
    with pytest.raises(ValueError, match="has not ended after 100 steps.*TimeLimit"):
        shared_collector().evaluate(env, 1, max_episode_steps=100, verbose=0)


def test_an_episode_may_last_as_long_as_its_environment_declares(monkeypatch):
    monkeypatch.setattr(_evaluation, "LONGEST_EPISODE", 10)
    env = Counter(20)
    with pytest.raises(ValueError, match="has not ended after 10 steps"):
        evaluated(env, 1)
    env.spec = gym.envs.registration.EnvSpec("Counter-v0", max_episode_steps=20)
    assert evaluated(env, 1) == [20]


def test_every_validation_plays_the_same_episodes():
    lottery = Counter(1, reward=lambda _: lottery.np_random.random())
    agent = shared_collector()
    history = agent.fit(Counter(), 15, steps_per_epoch=3, validation_env=lottery, verbose=0)
    scores = history.history["val_episode_return"]
    assert len(scores) == 5 and len(set(scores)) == 1


def test_a_partial_reset_spares_the_records_of_other_episodes():
    makers = [lambda length=length: Counter(length) for length in (3, 7, 5)]
    env = gym.vector.SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
    env = gym.wrappers.vector.RecordEpisodeStatistics(env)
    env = gym.wrappers.vector.TransformReward(env, lambda reward: reward * 9)
    assert evaluated(env, 3) == [3, 7, 5]
    episodes = collected(45, env).episodes
    assert {(total, length) for total, length, *_ in episodes} == {(3, 3), (7, 7), (5, 5)}


def test_atari_shows_what_gymnasiums_own_wrappers_do():
    ours = kn.envs.atari("ALE/Pong-v5")
    screens = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    stock = gym.wrappers.FrameStackObservation(screens, 4)
    pairs = [(ours.reset(seed=0)[0], stock.reset(seed=0)[0])]
    pairs += [(ours.step(step % 6)[0], stock.step(step % 6)[0]) for step in range(20)]
    for found, frames in pairs:
        np.testing.assert_array_equal(found, np.stack(frames, -1))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_emulators_vector_environment_gives_clipped_rewards_and_whole_scores(mode):
    gym.register_envs(pytest.importorskip("ale_py"))
    options = {"autoreset_mode": mode, "max_num_frames_per_episode": 600}
    layers = [keras.Input((4, 84, 84)), keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(6)]
    runs = []
    for clips in (True, False):
        env = gym.make_vec("ALE/SpaceInvaders-v5", 2, **options, reward_clipping=clips)
        random = kn.exploration.EpsilonGreedy(1.0)
        network = keras.Sequential(layers)
        agent = kn.agents.DQN(network, n_step=1, exploration=random, seed=0)
        scores = []
        callback = keras.callbacks.Callback()
        callback.on_episode_end = lambda _, logs, scores=scores: scores.append(
            logs["episode_return"]
        )
        agent.fit(env, 640, callbacks=[callback], verbose=0)
        runs.append((scores, agent.replay.get_state()["columns"]["reward"]))
    (scores, rewards), (true_scores, true_rewards) = runs
    assert scores == true_scores and len(scores) == 4 and min(scores) >= 5
    np.testing.assert_array_equal(rewards, np.sign(true_rewards))


def test_an_atari_life_may_be_an_episode_of_a_game_that_goes_on():
    env, lives = kn.envs.atari("BreakoutNoFrameskip-v4", terminal_on_life_loss=True), []
    for seed in (0, None, None, 0):
        lives.append(env.reset(seed=seed)[1]["lives"])
        while not env.step(1)[2]:
            pass
    assert lives == [5, 4, 3, 5]
