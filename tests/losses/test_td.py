import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from keras_noisy import losses


def floats(*values):
    return tf.constant(values, tf.float32)


@pytest.fixture(params=["eager", "xla"])
def run(request):
    if request.param == "eager":
        return lambda function, *arguments: function(*arguments)
    return lambda function, *arguments: tf.function(function, jit_compile=True)(*arguments)


@pytest.mark.parametrize(
    ("delta", "expected"), [(1.0, [0.125, 2.5]), (2.0, [0.125, 4.0]), (None, [0.125, 4.5])]
)
def test_huber(run, delta, expected):
    assert_allclose(run(losses.huber, floats(0.5, -3), delta), expected)


def test_the_best_legal_action_is_selected(run):
    values = floats([1, 100, -5], [7, 8, 9])
    best = run(losses.best_action, values, tf.constant([[1, 0, 1], [0, 1, 0]]))
    assert_array_equal(run(losses.select, values, best), [1, 8])
    assert_array_equal(losses.best_action(values.numpy()), [1, 2])


def test_a_zero_weight_removes_an_example_and_its_gradient():
    loss = floats(1, 3)
    with tf.GradientTape() as tape:
        tape.watch(loss)
        mean = losses.weighted_mean(loss, floats(1, 0))
    assert mean == 0.5
    assert_array_equal(tape.gradient(mean, loss), [0.5, 0])


def test_a_column_is_refused_where_it_would_broadcast():
    with pytest.raises(ValueError, match="`next_value` must have rank 1"):
        losses.td_target(floats(1, 2), floats(1, 1), floats([1], [2]))


def test_projection_by_hand(run):
    rows = floats(*[[0.2, 0.5, 0.3]] * 4)
    result = run(
        losses.project, floats(-1, 0, 1), rows, floats(0.5, 0, 0.5, 5), floats(0.9, 0, 0, 0)
    )
    assert_allclose(result, [[0.08, 0.37, 0.55], [0, 1, 0], [0, 0.5, 0.5], [0, 0, 1]], atol=1e-6)


@given(st.integers(2, 9), st.floats(-8, 8), st.floats(0, 1), st.integers(0, 99))
def test_projection_matches_a_loop(count, reward, discount, seed):
    atoms, expected = np.linspace(-2, 5, count), np.zeros(count + 1)
    chances = np.random.default_rng(seed).dirichlet(np.ones(count))
    for atom, chance in zip(atoms, chances, strict=True):
        position = (np.clip(reward + discount * atom, -2, 5) + 2) / 7 * (count - 1)
        expected[int(position)] += chance * (1 - position % 1)
        expected[int(position) + 1] += chance * (position % 1)
    result = losses.project(atoms, chances[None], np.array([reward]), np.array([discount]))
    assert_allclose(result[0], expected[:-1], atol=1e-5)


def test_distribution_losses_by_hand(run):
    assert_allclose(run(losses.quantile_loss, floats([0, 1]), floats([0.5, 3])), [0.90625])
    cross_entropy = run(losses.categorical_loss, floats([0, np.log(3)]), floats([0.5, 0.5]))
    assert_allclose(cross_entropy, [-np.log(0.25 * 0.75) / 2], rtol=1e-6)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_quantile_loss_matches_a_loop(count, samples, seed):
    rng, expected = np.random.default_rng(seed), 0
    quantiles, target = 2 * rng.normal(size=count), 2 * rng.normal(size=samples)
    for index, quantile in enumerate(quantiles):
        for error in target - quantile:
            huber = error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5
            expected += abs((index + 0.5) / count - (error < 0)) * huber / samples
    assert_allclose(losses.quantile_loss(quantiles[None], target[None]), [expected], rtol=1e-5)


def test_quantile_loss_takes_an_unknown_number_of_samples():
    signature = [tf.TensorSpec((None, 2)), tf.TensorSpec((None, None))]
    loss = tf.function(losses.quantile_loss, input_signature=signature)
    assert_allclose(loss([[0.0, 1.0]], [[0.5, 3.0]]), [0.90625])


def test_quantile_loss_at_given_levels():
    quantiles = floats([0, 4], [0, 4])
    target = floats([2], [2])
    # The errors are 2 and -2, and each has a Huber loss of 1.5.
    own_levels = losses.quantile_loss(quantiles, target, taus=floats([0.1, 0.3], [0.9, 0.5]))
    assert_allclose(own_levels, [1.5 * (0.1 + 0.7), 1.5 * (0.9 + 0.5)], rtol=1e-6)
    assert_allclose(losses.quantile_loss(quantiles, target, taus=[0.1, 0.3]), [1.2] * 2, rtol=1e-6)
    with pytest.raises(ValueError, match="one shape"):
        losses.quantile_loss(quantiles, target, taus=floats([0.1], [0.3]))
