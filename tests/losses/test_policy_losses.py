import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from keras_noisy import losses

seeds = st.integers(0, 2**32 - 1)


def gradient(function, value):
    value = tf.constant(value, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(value)
        result = function(value)
    return tape.gradient(result, value, unconnected_gradients="zero").numpy()


@pytest.mark.parametrize("compiled", [False, True])
def test_truncation_bootstraps_and_termination_does_not(compiled):
    def advantages(reward):
        # The 7 after the terminal step is a decoy.
        return losses.generalized_advantages(
            reward, [0.0, 0, 0], [0.0, 10, 7], [False, False, True], [False, True, False], 0.5, 1.0
        )

    function = (
        tf.function(advantages, jit_compile=True, autograph=False) if compiled else advantages
    )
    assert_allclose(function(tf.constant([1.0, 1, 100])), [4, 6, 100])


@given(seeds, st.integers(1, 40), st.floats(0, 1), st.floats(0, 1))
def test_advantages_match_a_loop(seed, length, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    reward, value, following = rng.normal(size=(3, length, 2))
    terminated, truncated = rng.random((2, length, 2)) < 0.1
    expected, later = np.zeros((length, 2)), 0
    for t in reversed(range(length)):
        error = reward[t] + gamma * np.where(terminated[t], 0, following[t]) - value[t]
        later = error + gamma * gae_lambda * np.where(terminated[t] | truncated[t], 0, later)
        expected[t] = later
    got = losses.generalized_advantages(
        reward, value, following, terminated, truncated, gamma, gae_lambda
    )
    assert_allclose(got, expected, atol=1e-5)


def test_discounted_returns():
    assert_allclose(losses.discounted_returns([1, 2, 4, 8], [0.5, 0.5, 0, 0.5]), [3, 4, 4, 8])


def test_standardize_skips_padding_and_zeroes_equal_values():
    assert_allclose(losses.standardize([1.0, 5, 99], [True, True, False]), [-1, 1, 0], atol=1e-6)
    for values in ([3.0], [0.0] * 4, [0.1] * 65, [1234.567] * 1000):
        assert not losses.standardize(values).numpy().any()


def test_a_masked_softmax():
    logits, mask = [[0, math.log(3), 50], [1, 2, 3]], [[1, 1, 0], [0, 0, 0]]
    logs = losses.categorical_log_probability(logits, [1, 0], mask)
    assert_allclose(logs, np.log([0.75, 1 / 3]), rtol=1e-6)
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert_allclose(losses.categorical_entropy(logits, mask), [entropy, math.log(3)], rtol=1e-6)
    slopes = gradient(lambda x: losses.categorical_entropy(x, mask), logits)
    assert np.isfinite(slopes).all() and slopes[0, 2] == 0 and slopes[0, 0] > 0


def test_a_gaussian():
    logs = losses.gaussian_log_probability([[0.0, 1]], [0, math.log(2)], [[1.0, 5]])
    assert_allclose(logs, [-0.5 - 2 - math.log(2) - math.log(math.tau)], rtol=1e-6)
    entropy = losses.gaussian_entropy([0, math.log(2)])
    assert_allclose(entropy, 1 + math.log(2 * math.tau), rtol=1e-6)


@given(st.floats(-30, 30), st.sampled_from([-1.0, 1.0]), st.floats(0, 2))
def test_a_clipped_action_has_the_probability_of_its_tail(distance, side, excess):
    def logs(mean):
        return losses.gaussian_log_probability(mean, [0.0], [[side * (1 + excess)]], [-1], [1])

    mean, tail = [[side * (1 - distance)]], 0.5 * math.erfc(distance / math.sqrt(2))
    assert_allclose(logs(mean), [math.log(tail)], rtol=1e-4, atol=1e-5)
    slope = side * math.exp(-(distance**2) / 2) / math.sqrt(math.tau) / tail
    assert_allclose(gradient(logs, mean), [[slope]], rtol=1e-3, atol=1e-5)


def test_an_infinite_bound_clips_nothing():
    def logs(mean):
        return losses.gaussian_log_probability(mean, [0.0], [[3.0]], [-np.inf], [np.inf])

    assert_allclose(gradient(logs, [[1.0]]), [[2]])


def test_each_action_gets_its_own_credit():
    slopes = gradient(lambda x: losses.policy_gradient_loss(x, [2.0, -3]), [-1.0, -1])
    assert_allclose(slopes, [-2, 3])
    assert not gradient(lambda x: losses.policy_gradient_loss([-1.0], x), [2.0]).any()


def test_clipping_stops_gains_and_never_losses():
    ratio, advantage = [1.5, 1.5, 0.5, 0.5, 1.0], [2.0, -2, 2, -2, 2]
    assert_allclose(losses.clipped_policy_loss(ratio, advantage), [-2.4, 3, -1, 1.6, -2], rtol=1e-6)
    slopes = gradient(lambda x: losses.clipped_policy_loss(x, advantage), ratio)
    assert_allclose(slopes, [0, 2, -2, 0, -2])


@pytest.mark.parametrize(
    "function", [losses.policy_gradient_loss, losses.clipped_policy_loss, losses.discounted_returns]
)
def test_a_column_is_not_broadcast(function):
    with pytest.raises(ValueError, match=r"one shape.*\(3, 1\)"):
        function(np.ones(3), np.ones((3, 1)))
