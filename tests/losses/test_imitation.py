import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_noisy import losses

# The legal actions have the probabilities 1/8, 2/8 and 5/8. The fourth is a cheap decoy.
LOGITS = np.log([[1, 2, 5, 1000]], dtype=np.float32)
COSTS = np.float32([[3, 3.000001, 900, 0]])
MASK = np.array([[1, 1, 1, 0]], np.int8)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function(jit_compile=True)], ids=["eager", "xla"])
def test_hand_computed_values(wrap):
    values = wrap(
        lambda logits: [
            losses.any_good_action_loss(logits, COSTS, MASK),
            losses.single_action_loss(logits, np.array([2]), MASK),
            losses.max_advantage_loss(logits, COSTS, MASK),
            losses.max_advantage_loss(logits, COSTS, MASK, dead_end_cost=500),
        ]
    )(LOGITS)
    expected = [math.log(8 * 4) / 2, math.log(8 / 5), 897 * 5 / 8, 497 * 5 / 8]
    np.testing.assert_allclose(np.concatenate(values), expected, rtol=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_they_match_naive_loops(seed, actions):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, (4, actions)).astype(np.float32)
    costs = rng.choice(np.float32([-2, 1, 1.004, 1.02, 7, 9, np.inf]), (4, actions))
    mask, caps = rng.random((4, actions)) < 0.7, rng.choice(np.float32([7, 500]), 4)
    mask[:, 0] |= ~mask.any(1)
    any_good, advantage = [], []
    for row, cap in enumerate(caps):
        legal = np.flatnonzero(mask[row])
        policy = {a: math.exp(logits[row, a]) / np.exp(logits[row, legal]).sum() for a in legal}
        q = {a: min(costs[row, a], cap) for a in legal}
        good = [a for a in legal if q[a] < cap and q[a] - min(q.values()) < 0.01]
        any_good.append(sum(-math.log(policy[a]) / len(good) for a in good))
        advantage.append(sum(policy[a] * q[a] for a in legal) - min(q.values()))
    found = losses.any_good_action_loss(logits, costs, mask, caps, tolerance=0.01)
    np.testing.assert_allclose(found, any_good, atol=1e-5)
    found = losses.max_advantage_loss(logits, costs, mask, caps)
    np.testing.assert_allclose(found, advantage, atol=2e-4)


@pytest.mark.parametrize("loss", [losses.any_good_action_loss, losses.max_advantage_loss])
def test_a_dead_end_gives_no_loss_and_no_gradient(loss):
    logits = tf.constant([[1.0, 2.0], [1.0, 2.0]])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        values = loss(logits, np.float32([[np.inf, np.inf], [1, 2]]), np.array([[1, 1], [0, 0]]))
    np.testing.assert_array_equal(values, 0)
    np.testing.assert_array_equal(tape.gradient(values, logits), 0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_cheapest_action_alone_is_good_at_any_scale(dtype):
    costs = np.float32([[0, 0.005], [900, 900.005], [-900.005, -900], [1e-9, 2e-9], [900, np.inf]])
    logits = np.log([[1, 3]] * len(costs)).astype(dtype)
    np.testing.assert_allclose(losses.any_good_action_loss(logits, costs), math.log(4), rtol=2e-3)
    advantages = losses.max_advantage_loss(logits.astype("float32"), costs)
    np.testing.assert_allclose(advantages / 0.75, [0.005, 0.005, 0.005, 1e-9, 900], rtol=0.01)


def test_a_confident_mistake_is_not_clipped():
    logits = np.float32([[0, 200]])
    assert losses.any_good_action_loss(logits, np.float32([[0, 1]])) == 200
    assert losses.single_action_loss(logits, np.array([0])) == 200


def test_costs_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"\(1, 4\).*\(1, 1\)"):
        losses.max_advantage_loss(LOGITS, COSTS[:, :1])
