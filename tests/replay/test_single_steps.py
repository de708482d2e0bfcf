"""A data set holds single steps, whatever its replay summed, and logged rows stay single."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import keras_noisy as kn
from keras_noisy.acting import Experience
from tests.replay.parts import ACTIONS, GAMMA, SEEN, feed_of
from tests.replay.test_writers import ENVS, pieces, random_steps


def make_feed(n_step=3, capacity=200, **settings):
    return feed_of(kn.replay.Uniform(capacity), n_step=n_step, **settings)


def collect(feed, seeds):
    """Interleaves a stream for each seed. Returns each step's outcome by its observation."""
    outcomes = {}
    streams = []
    for seed in seeds:
        steps = random_steps(seed)
        steps["observation_0"] += 100 * seed
        steps["next_observation_0"] += 100 * seed
        streams.append(pieces(steps, 5))
        for place in zip(*steps["valid"].nonzero(), strict=True):
            seen = steps["observation_0"][place].item()
            outcomes[seen] = steps["reward"][place], seen + ENVS, steps["terminated"][place]
    for together in zip(*streams, strict=True):
        for stream, piece in enumerate(together):
            feed.add(Experience(data=piece, steps=1, episodes=[], disagreement=0.0, stream=stream))
    return outcomes


def outcomes_of(data):
    outcomes = zip(data.rewards, data.next_observations[:, 0], data.terminations, strict=True)
    return dict(zip(data.observations[:, 0], outcomes, strict=True))


def chain():
    return kn.Dataset(
        SEEN,
        ACTIONS,
        observations=[900, 901, 902],
        actions=[0, 0, 0],
        rewards=[1, 2, 4],
        next_observations=[901, 902, 903],
        terminations=[0, 0, 1],
    )


@pytest.mark.parametrize("n_step", [1, 3, 5])
@pytest.mark.parametrize("capacity", [200, 31])
def test_from_replay_gives_the_steps_that_were_taken(n_step, capacity):
    feed = make_feed(n_step, capacity)
    taken = collect(feed, seeds=[0, 1])
    feed.end_episodes()
    taken |= collect(feed, seeds=[2])
    feed.end_episodes()
    data = kn.Dataset.from_replay(feed.replay)
    data.log.require_targets(feed.replay.setup.spaces)
    assert len(data) == min(capacity, len(taken))
    assert outcomes_of(data).items() <= taken.items()


def test_a_run_that_was_saved_in_mid_episode_is_not_joined_to_the_next():
    saved = make_feed()
    taken = collect(saved, seeds=[0])
    feed = make_feed(n_step=1, capacity=150)
    feed.set_state(saved.get_state(copy=True))
    taken |= collect(feed, seeds=[1])
    found = outcomes_of(kn.Dataset.from_replay(feed.replay))
    assert found.items() <= taken.items()
    assert len(found) >= len(taken) - 3 * ENVS


@pytest.mark.parametrize("n_step", [1, 3])
def test_sums_from_an_older_file_are_refused(n_step):
    saved = make_feed()
    collect(saved, seeds=[0])
    state = saved.get_state(copy=True)
    del state["replay"][2]["steps"]
    feed = make_feed(n_step)
    feed.set_state(state)
    with pytest.raises(ValueError, match="count the logger's later actions"):
        kn.Dataset.from_replay(feed.replay).log.require_targets(feed.replay.setup.spaces)


def test_logged_sequences_give_one_step_targets_beside_the_agents_own():
    saved = make_feed(sequence_length=4)
    collect(saved, seeds=[0])
    saved.add_dataset(chain())
    feed = make_feed(sequence_length=4, capacity=48)
    feed.set_state(saved.get_state(copy=True))
    collect(feed, seeds=[1])
    batch = feed.replay.read(np.arange(len(feed.replay)), None)
    seen = batch["observation_0"][:, :-1, 0]
    is_logged = (seen >= 900) & (batch["weight"] > 0)
    assert is_logged.any()
    assert_array_equal(batch["reward"][is_logged], 2 ** (seen[is_logged] - 900))
    assert (batch["discount"][(seen >= 100) & (seen < 200)] == GAMMA**3).any()


def test_logged_rows_take_a_new_gamma():
    saved = make_feed()
    saved.add_dataset(chain())
    feed = make_feed(gamma=0.25)
    feed.set_state(feed.adopt(saved.get_state(copy=True), {"gamma": GAMMA, "n_step": 3}))
    assert feed.replay.storage.columns["discount"][:3].tolist() == [0.25, 0.25, 0]


def test_a_default_replay_grows_to_hold_a_saved_one():
    saved = make_feed()
    collect(saved, seeds=[0])
    feed = make_feed(capacity=10, may_grow=True)
    feed.set_state(saved.get_state(copy=True))
    assert len(feed.replay) == len(saved.replay) > 10
