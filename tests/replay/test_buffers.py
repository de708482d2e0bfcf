import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.replay._sum_tree import SumTree
from keras_noisy.saving import read_state, write_state
from tests.replay import parts


def opened(replay, space=None):
    space = space or spaces.Box(0, np.inf, (1,))
    return parts.opened(replay, space, spaces.Discrete(2, start=5))


def numbered(start, count):
    rows = np.arange(start, start + count)
    return kn.Transition(rows[:, None], 5 + rows % 2, rows, np.ones(count), rows[:, None] + 1)


@given(st.integers(1, 9), st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_a_buffer_holds_the_latest_rows_whole(capacity, counts):
    for replay in (opened(kn.replay.Uniform(capacity)), opened(kn.replay.Prioritized(capacity))):
        for index, count in enumerate(counts):
            replay.add(numbered(sum(counts[:index]), count))
        batch = replay.sample(500)
        kept = range(sum(counts))[-capacity:]
        assert len(replay) == len(kept) and set(batch.reward) == set(kept)
        assert_array_equal(batch.next_observation[:, 0], batch.reward + 1)
        assert_array_equal(batch.action, 5 + batch.reward % 2)


@given(st.sampled_from([1, 7, 8193, 50_000]), st.integers(0, 99))
def test_the_tree_matches_a_running_sum(capacity, seed):
    rng = np.random.default_rng(seed)
    tree = SumTree(capacity)
    masses = np.zeros(capacity)
    for _ in range(3):
        slots = rng.integers(capacity, size=40)
        values = rng.random(40)
        tree.set(slots, values)
        for slot, value in zip(slots, values, strict=True):
            masses[slot] = value
    shares = rng.random(100)
    assert_array_equal(tree.find(shares), masses.cumsum().searchsorted(shares * masses.sum()))


def test_priorities_and_weights_by_hand():
    replay = opened(kn.replay.Prioritized(8, alpha=0.5, beta=[(0, 0.0), (10, 1.0)]))
    replay.add(numbered(0, 2))
    replay.update_priorities(np.array([0, 1, 0]), np.array([100.0, -9.0, 1.0]))
    replay.add(numbered(2, 1))
    slots, weights = replay.draw((1, 1400), step=5)
    assert_allclose(np.bincount(slots[0]), [100, 300, 1000], atol=2)
    assert_allclose(np.unique(weights), [0.1**0.5, 3**-0.5, 1], rtol=1e-5)


def test_extreme_priorities_never_draw_an_empty_slot():
    replay = opened(kn.replay.Prioritized(5, alpha=1))
    rng = np.random.default_rng(0)
    replay.add(numbered(0, 3))
    for _ in range(2500):
        replay.update_priorities(rng.integers(3, size=4), 10 ** rng.uniform(-8, 8, 4))
        slots, weights = replay.draw((2, 4), 0)
        assert slots.max() < 3 and 0 < weights.min() <= weights.max() == 1


@pytest.mark.parametrize("axis", [1, -1])
def test_stacked_frames_are_stored_once_and_come_back_exactly(axis, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(24, 40, 40), dtype=np.uint8)
    stacks = np.stack([frames[k : k + 21] for k in range(4)], axis)
    space = spaces.Box(0, 255, stacks.shape[1:], np.uint8)
    replay = opened(kn.replay.Uniform(12), space)
    other = opened(kn.replay.Uniform(12), space)
    replay.add(numbered(0, 20)._replace(observation=stacks[:-1], next_observation=stacks[1:]))
    write_state(tmp_path / "replay", "replay", replay.get_state())
    other.set_state(read_state(tmp_path / "replay", "replay"))
    for buffer in (replay, other):
        columns = buffer.storage.columns
        both = [*columns["observation_0"].flat, *columns["next_observation_0"].flat]
        assert len(set(map(id, both))) == 12 + 4
        batch = buffer.sample(30)
        assert_array_equal(batch.observation, stacks[batch.reward.astype(int)])
        assert_array_equal(batch.next_observation, stacks[batch.reward.astype(int) + 1])


def test_frames_are_small_in_memory_and_plain_in_a_file(tmp_path):
    frames = np.zeros((24, 40, 40), np.uint8)
    frames[np.arange(24), np.arange(24), 7] = 255  # A ball falls through an empty screen.
    stacks = np.stack([frames[k : k + 21] for k in range(4)], axis=-1)
    space = spaces.Box(0, 255, stacks.shape[1:], np.uint8)
    replay = opened(kn.replay.Uniform(20), space)
    replay.add(numbered(0, 20)._replace(observation=stacks[:-1], next_observation=stacks[1:]))
    write_state(tmp_path / "replay", "replay", replay.get_state())
    saved = read_state(tmp_path / "replay", "replay")
    assert_array_equal(saved["frames"]["observation_0"]["frames"], frames.reshape(24, -1))

    for state in (replay.get_state(), saved):
        other = opened(kn.replay.Uniform(20), space)
        other.set_state(state)
        held = other.storage.columns["observation_0"]
        assert max(len(frame) for frame in held.flat) < frames[0].nbytes / 10
        assert_array_equal(other.take(np.arange(20))["observation_0"], stacks[:-1])


def test_bad_use_is_refused():
    with pytest.raises(MemoryError, match=r"needs 32,000.0 GB"):
        opened(kn.replay.Uniform(10**12))
    replay = opened(kn.replay.Uniform(4))
    with pytest.raises(ValueError, match="belongs to another agent"):
        opened(replay)
    with pytest.raises(ValueError, match=r"`reward` must have shape \(\)"):
        replay.add(numbered(0, 2)._replace(reward=np.ones((2, 2))))
    with pytest.raises(FloatingPointError, match="`reward` is not finite"):
        replay.add(numbered(0, 1)._replace(reward=[np.nan]))
    with pytest.raises(ValueError, match="is empty"):
        replay.sample(1)
