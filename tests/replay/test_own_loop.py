"""Steps and batches that a user's own loop gives to a replay."""

import numpy as np
import pytest

import keras_noisy as kn
from tests.helpers import assert_same
from tests.replay.parts import NoStatistics, feed_of, opened
from tests.replay.test_buffers import numbered


@pytest.mark.parametrize("kind", [kn.replay.Uniform, kn.replay.Prioritized])
def test_single_steps_are_joined_by_the_agents_n_step(kind):
    statistics = NoStatistics()
    replay = feed_of(kind(9), n_step=2, scaling=statistics).replay
    place = np.zeros(1, np.float32)  # One array, which the environment changes in place.
    for reward, terminated, truncated in [(1, 0, 0), (2, 1, 0), (4, 0, 1), (8, 0, 0), (16, 0, 0)]:
        replay.add_step(place, 0, reward, place + 1, terminated, truncated)
        place += 1
    assert len(replay) == 4 and statistics.count == 5
    replay.end_episodes()
    rows = replay.take(np.arange(5))
    assert rows["observation_0"][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert rows["next_observation_0"][:, 0].tolist() == [2, 2, 3, 5, 5]
    assert rows["reward"].tolist() == [2, 2, 4, 16, 16]
    assert rows["discount"].tolist() == [0, 0, 0.5, 0.25, 0.5]
    assert kn.Dataset.from_replay(replay).rewards.tolist() == [1, 2, 4, 8, 16]


def test_a_step_that_does_not_follow_the_last_is_refused_and_changes_nothing():
    replay = opened(kn.replay.Uniform(9), mask_key="action_mask")
    masks = {"action_mask": [1, 1, 0], "next_action_mask": [0, 1, 1]}
    replay.add_step([0], 0, 1, [1], False, False, **masks)
    before = replay.get_state()
    with pytest.raises(ValueError, match="Report `truncated` before a reset"):
        replay.add_step([0], 0, 1, [1], False, False, **masks)
    with pytest.raises(ValueError, match="`next_action_mask`"):
        replay.add_step([1], 0, 1, [2], False, True, action_mask=[1, 1, 0])
    with pytest.raises(ValueError, match="`terminated` must be"):
        replay.add_step([1], 0, 1, [2], 0.3, False, **masks)
    assert_same(replay.get_state(), before)
    replay.end_episodes()
    replay.add_step([0], 0, 1, [1], np.False_, False, **masks)
    assert replay.sample(1).next_action_mask.tolist() == [[False, True, True]]


def test_a_batch_whose_rows_are_all_gone_sets_no_priority():
    feed = feed_of(kn.replay.Prioritized(2))
    rows = numbered(0, 2)._replace(action=[0, 1])
    feed.replay.add(rows)
    batch = feed.replay.sample(4)
    feed.replay.add(rows)
    feed.feedback(feed.from_batch(batch), {"priority": np.full((1, 4), 9.0)})
    assert feed.replay.get_state()["masses"].tolist() == [1, 1]


def test_a_default_replay_says_that_the_agent_must_be_built():
    with pytest.raises(AttributeError, match=r"agent.build_for\(env\)"):
        kn.agents.DQN().replay.add(None)
