"""The checks that stop a run whose values cannot be right."""

import numpy as np
import pytest
import tensorflow as tf

import keras_noisy as kn
from keras_noisy.agents._support import SupportCheck
from keras_noisy.feeds import ValueLimits
from tests.agents.test_offline import log


def limits_of(rewards, terminations, gamma=0.99, step_error=0.0):
    data = log([0, 1], [0, 0], rewards, [1, 2], terminations)
    return ValueLimits(data, gamma, get_step_error=lambda: step_error)


@pytest.mark.parametrize(
    ("rewards", "terminations", "gamma", "low", "high"),
    [
        ([2400, 3], [1, 1], 0.99, 3, 2400),
        ([0, 1], [0, 1], 0.99, 0, 1),
        ([1, 1], [0, 1], 0.99, 1, 100),
        ([-1, -1], [0, 1], 0.99, -100, -1),
        ([1, 0], [0, 1], 1, 0, np.inf),
        ([-1, 0], [0, 1], 1, -np.inf, 0),
    ],
)
def test_the_limits_are_what_the_rewards_could_add_up_to(rewards, terminations, gamma, low, high):
    limits = limits_of(rewards, terminations, gamma)
    assert (limits.low, limits.high) == pytest.approx((low, high))


def watch(limits, values):
    for value in values:
        limits.watch(np.array([value]), updates=250)


@pytest.mark.parametrize("values", [[5, 6, 7, 8], [-5, -6, -7, -8], [9, 9, 9, 9]])
def test_values_that_stay_far_out_are_an_error(values):
    with pytest.raises(FloatingPointError, match="running away.*1 to 1.*`conservatism`"):
        watch(limits_of([1, 1], [1, 1]), values)


@pytest.mark.parametrize(
    ("rewards", "step_error", "values"),
    [
        ([1, 1], 0, [500, 600, 700]),  # A short run.
        ([1, 1], 0, [900, 800, 700, 600, 500]),  # A network that started far off.
        ([1, 1], 0, [500, 600, 100, 700, 800]),  # Passing swings.
        ([1, 1], 3, [250, 300, 350, 390]),  # What the conservative penalty may add.
        ([0, 0], 0, [5, 6, 7, 8]),
    ],
)
def test_a_sound_run_is_no_error(rewards, step_error, values):
    watch(limits_of(rewards, [0, 1], step_error=step_error), values)


def watch_targets(reward, next_atom, updates):
    """The range is 0 to 1, and the next state's mass lies on one of three atoms."""
    check = SupportCheck(kn.agents.CategoricalValues(3, 0, 1))
    batch = kn.Transition(None, None, tf.constant([reward]), tf.constant([0.9]), None)
    results = check.measure(batch, 50 * tf.one_hot([[next_atom]], 3), scale=1.0)
    check.watch({name: np.full(updates, value) for name, value in results.items()})


def test_targets_may_reach_an_edge_of_the_support_but_not_stay_past_it():
    watch_targets(reward=1.0, next_atom=0, updates=5000)
    watch_targets(reward=0.1, next_atom=2, updates=5000)
    watch_targets(reward=0.5, next_atom=2, updates=100)
    with pytest.raises(ValueError, match="pile up on an edge"):
        watch_targets(reward=0.5, next_atom=2, updates=1000)
    with pytest.raises(ValueError, match="pile up on an edge"):
        watch_targets(reward=-2.0, next_atom=2, updates=1)
