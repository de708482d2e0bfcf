"""The statistics alone, in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from keras_noisy._common.spread import measure_spread
from keras_noisy.scaling._history import BATCHES, History
from keras_noisy.scaling._moves import Strain
from keras_noisy.scaling._outliers import Limits
from keras_noisy.scaling._rewards import RewardHistory
from keras_noisy.scaling._sample import Sample
from keras_noisy.scaling._stages import Stages

RNG = np.random.default_rng


def history_of(rewards, terminated=False, least_scale=0.0, stream=0, memory=100_000):
    """Counts rewards in pieces of 100, as episodes of 20 steps."""
    history = History(None, RewardHistory(0.9, least_scale))
    history.memory = memory
    rewards = np.asarray(rewards, float)
    columns = {
        "reward": rewards,
        "terminated": np.broadcast_to(terminated, len(rewards)),
        "truncated": np.arange(len(rewards)) % 20 == 19,
        "valid": np.ones(len(rewards), bool),
    }
    for start in range(0, len(rewards), 100):
        if history.add({k: x[start : start + 100, None] for k, x in columns.items()}, stream):
            history.flush()
    history.flush()
    return history


def scale_of(*args, **kwargs):
    history = history_of(*args, **kwargs)
    return history.rewards.measure(history.memory).scale


def counted(history, reward):
    return float(history.rewards.limits.apply(np.float64(reward)))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(3, 15), st.sampled_from([1, 5, 300]))
def test_a_repeated_wild_value_leaves_the_spread_as_it_is(seed, power, repeats):
    clean = RNG(seed).normal(20, 2, (1000, 1))
    dirty = np.concatenate([np.full((repeats, 1), -(10**power)), clean])
    assert_allclose(measure_spread(dirty), [[clean.mean()], [clean.std()]])


def test_a_rare_flag_and_a_common_tail_count_in_full():
    flag = np.zeros(1000)
    flag[3] = 50
    tail = RNG(0).normal(size=1000) * np.where(np.arange(1000) % 5, 0.01, 1)
    _, deviations = measure_spread(np.column_stack([flag, tail]))
    assert deviations[0] == pytest.approx(49.95 / 5)
    assert deviations[1] >= tail.std() * 0.99


def test_a_sample_is_even_over_its_memory_and_over_any_period():
    sample = Sample(1000)
    for start in range(0, 100_000, 700):
        sample.add({"number": np.arange(start, start + 700)}, memory=32_000)
    numbers = sample.columns["number"]
    assert len(numbers) == pytest.approx(1000, abs=5) and numbers.min() >= sample.count - 32_000
    assert np.ptp(np.bincount(numbers % 32)) <= 8


@pytest.mark.parametrize("step", [0, 3, 2500])
@pytest.mark.parametrize("size", [1e3, -1e9])
def test_a_reward_that_is_seen_once_counts_as_the_farthest_that_recurs(step, size):
    clean = RNG(0).integers(2, size=3000) * 1.0
    dirty = clean.copy()
    dirty[step] = size
    assert scale_of(dirty) == pytest.approx(scale_of(clean), rel=0.02)
    assert -1 <= counted(history_of(dirty), size) <= 2


@pytest.mark.parametrize(("sizes", "recurs"), [([400] * 2, False), ([400, 380, 410], True)])
def test_a_penalty_counts_in_full_from_its_third_time(sizes, recurs):
    rewards = RNG(0).integers(1, 3, size=3000) * 1.0
    rewards[500 : 500 + 700 * len(sizes) : 700] = np.negative(sizes)
    assert (counted(history_of(rewards), -400) == -400) == recurs


def test_penalties_of_all_sizes_count_once_they_are_many():
    rewards = RNG(0).integers(1, 3, size=3000) * 1.0
    rewards[::250] = -100 * 1.5 ** np.arange(12)
    assert counted(history_of(rewards), -1000) == -1000


def test_a_step_that_batches_show_again_does_not_recur_by_that():
    rewards = RNG(0).integers(2, size=20_000) * 1.0
    rewards[::500] = -1000
    assert counted(history_of(rewards, stream=BATCHES), -1000) >= -1
    assert counted(history_of(rewards), -1000) == -1000
    rewards[::50] = -1000
    assert counted(history_of(rewards.repeat(2), stream=BATCHES), -1000) == -1000


@pytest.mark.parametrize("cost", [0, 0.0005])
def test_a_first_reward_after_a_run_of_zeros_is_no_outlier(cost):
    rewards = -cost * RNG(0).integers(2, size=5000)
    rewards[4000] = 1
    assert counted(history_of(rewards), 1) == 1


def test_the_reward_at_a_first_terminal_state_is_no_outlier():
    rewards = -RNG(0).uniform(0, 0.1, 3000)
    rewards[2000] = 100
    assert counted(history_of(rewards, terminated=rewards > 0), 100) == 100
    assert counted(history_of(rewards), 100) < 1


def test_a_sum_of_rewards_is_limited_by_its_own_length():
    limits = Limits(usual=1000, reach=1, low=990, high=1010)
    sums = np.float64([3005, 2000, 1e6])
    assert limits.apply(sums, fewest=3, most=3).tolist() == [3005, 2997, 3003]


def test_an_offset_changes_the_scale_only_where_episodes_terminate():
    rewards = RNG(0).normal(size=3000)
    assert scale_of(rewards + 1000) == pytest.approx(scale_of(rewards))
    ends = np.arange(3000) % 20 == 19
    assert scale_of(rewards + 1000, ends) > 100 * scale_of(rewards, ends)


def test_the_scale_forgets_rewards_that_shrink_at_once_or_slowly():
    rewards = RNG(0).uniform(size=6000)
    at_once = history_of(np.concatenate([1000 * rewards, rewards[:3000]]))
    assert at_once.rewards.measure(1e5).scale == pytest.approx(scale_of(rewards), rel=0.15)
    assert 0 < at_once.take_new_stage() <= 3000 and at_once.take_new_stage() is None
    fading = RNG(0).uniform(size=30_000) * np.geomspace(1000, 1, 30_000)
    slowly = history_of(np.concatenate([fading, rewards]), memory=5000)
    assert slowly.rewards.measure(5000).scale == pytest.approx(scale_of(rewards), rel=0.15)
    assert slowly.take_new_stage() is None


def test_phases_that_alternate_soon_count_as_one_stage():
    rewards = RNG(0).uniform(size=100_000) * np.where(np.arange(100_000) // 3000 % 2, 1, 1000)
    assert 0 < history_of(rewards).stage_start < 40_000


def test_a_stage_says_how_each_entry_converts():
    stages = Stages()
    windows = RNG(0).normal([400, 420, 290, 5], [30, 30, 4, 1], (3, 500, 4))
    rewards = RNG(1).normal(size=500)
    assert not any(stages.change_in(window, rewards) for window in windows[:2])
    change = stages.change_in(windows[2] * [1e-3, 1e-3, 1, 1] - [0, 0, 273, 0], rewards)
    assert change.of_observations and not change.of_rewards
    assert_allclose(change.factor, [1e-3, 1e-3, 1, 1])
    assert_allclose(change.shift, [0, 0, -273, 0], atol=2)


@pytest.mark.parametrize("old_rows", [0, 30, 90, 200, 400, 480])
def test_an_offset_that_begins_within_a_window_is_read_as_an_offset(old_rows):
    stages = Stages()
    rows = RNG(0).uniform(-1, 1, (2500, 1))
    rows[1000 + old_rows :] += 273
    changes = [stages.change_in(window, np.zeros(500)) for window in np.split(rows, 5)]
    [change] = filter(None, changes)
    assert_allclose([change.factor, change.shift], [[1], [273]], atol=0.2)


def test_each_of_several_stages_is_noticed_as_soon():
    rewards = RNG(0).uniform(size=16_000) * np.repeat([1e6, 1e3, 1, 1e-3], 4000)
    assert 12_000 <= history_of(rewards).stage_start <= 14_000


def test_glitches_and_a_sentinel_are_left_out_beside_a_few_whole_numbers():
    clean = RNG(0).integers(-2, 4, (2000, 1)) * 1.0
    dirty = np.concatenate([clean, [[1e6], [7e5], [-3e4]], np.full((100, 1), -9999)])
    assert_allclose(measure_spread(dirty), [[clean.mean()], [clean.std()]])


def test_a_stuck_sensor_is_no_stage():
    stages = Stages()
    windows = RNG(0).normal(size=(3, 500, 1))
    windows[2] = -9999
    assert not any(stages.change_in(window, np.zeros(500)) for window in windows)


@pytest.mark.parametrize(
    ("rewards", "floor"),
    [
        ([0, -0.0005], True),  # Deep Sea before its treasure is found.
        ([0, 0.001], False),
        (-np.linspace(0.002, 0.05, 30), False),
        ([*[-0.002] * 30, *-np.linspace(0.003, 0.05, 30)], False),  # The least cost is common.
        ([0, -1], False),
    ],
)
def test_the_automatic_floor_holds_only_while_nothing_has_been_gained(rewards, floor):
    drawn = RNG(0).choice(rewards, 2000)
    assert scale_of(drawn, least_scale="auto") == (1 if floor else scale_of(drawn))


def test_the_first_reward_shows_the_size_of_the_automatic_floor():
    assert scale_of([0] * 2000 + [0.001], least_scale="auto") == 0.001


def test_rewards_whose_differences_float32_loses_are_refused():
    with pytest.raises(ValueError, match="lost in the float32"):
        history_of(1e10 + RNG(0).uniform(size=200))


def test_weights_bear_a_little_stretching_and_no_jump():
    strain = Strain()
    ratios = np.float64([1.5, 1000, 1.5])
    drifts = np.array([False, False, True])
    borne = [strain.bear(ratios, np.zeros(3), drifts)[0] for _ in range(3)]
    assert_allclose(borne, [[1.5, 1, 1], [2 / 1.5, 1, 1], [1, 1, 1]])
