"""Losses for imitating a teacher. The teacher's values are costs: lower is better."""

import math

from keras import backend, ops

from keras_noisy._common.costs import FLOAT32_ROUNDING, LEAST_CAP
from keras_noisy.losses._policy import categorical_log_probability, log_policy
from keras_noisy.losses._shapes import Tensor, with_rank


def any_good_action_loss(
    logits: Tensor,
    costs: Tensor,
    mask: Tensor | None = None,
    dead_end_cost: Tensor | None = None,
    tolerance: float = 0.0,
) -> Tensor:
    """Returns the cross-entropy `(B,)` with a uniform label on the good actions, or 0 if none is.

    A legal action is good if it costs what the cheapest does, to one part in a million.

    Args:
        logits: `(B, A)`. The softmax covers the legal actions.
        costs: The teacher's cost of each action, `(B, A)`. An infinite cost is a dead end.
        mask: True for each legal action, `(B, A)`.
        dead_end_cost: If given, costs are capped at it, and no action that reaches it is good.
            A number, or `(B,)`.
        tolerance: An action is also good if it costs less than the cheapest plus this.
    """
    logits, costs, cap = _capped(logits, costs, mask, dead_end_cost)
    cheapest = ops.min(costs, -1, keepdims=True)
    regret = costs - cheapest
    is_tied = ops.logical_or(regret <= FLOAT32_ROUNDING * ops.abs(cheapest), regret < tolerance)
    good = ops.logical_and(costs < cap, is_tied)
    total = ops.sum(ops.where(good, -log_policy(logits, mask), 0), -1)
    return total / ops.maximum(ops.sum(ops.cast(good, total.dtype), -1), 1)


def single_action_loss(logits: Tensor, action: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns the cross-entropy `(B,)` of `logits (B, A)` with the teacher's `action (B,)`."""
    return -categorical_log_probability(logits, action, mask)


def max_advantage_loss(
    logits: Tensor, costs: Tensor, mask: Tensor | None = None, dead_end_cost: Tensor | None = None
) -> Tensor:
    """Returns how much more the policy's action costs than the best, in expectation, `(B,)`.

    The arguments are those of `any_good_action_loss`. Without a `dead_end_cost`, an infinite cost
    counts as twice the row's highest finite cost, and at least as 500.
    """
    logits, costs, _ = _capped(logits, costs, mask, dead_end_cost)
    regret = costs - ops.min(costs, -1, keepdims=True)
    policy = ops.exp(log_policy(logits, mask))
    return ops.sum(policy * ops.cast(regret, policy.dtype), -1)


def _capped(logits: Tensor, costs: Tensor, mask: Tensor | None, cap: Tensor | None) -> list[Tensor]:
    """Returns the logits, the costs with each illegal action at the cap, and the cap."""
    logits, costs = with_rank(2, logits=logits, costs=costs)
    if logits.shape[1] != costs.shape[1]:
        raise ValueError(
            f"`costs` must have the shape of `logits`, {tuple(logits.shape)}. "
            f"Received: shape {tuple(costs.shape)}"
        )
    # Half precision would round different costs to the same one.
    dtype = "float64" if backend.standardize_dtype(logits.dtype) == "float64" else "float32"
    costs = ops.cast(costs, dtype)
    if mask is not None:
        costs = ops.where(ops.cast(mask, "bool"), costs, math.inf)
    if cap is None:
        highest = ops.max(ops.where(costs < math.inf, costs, 0), -1)
        cap = ops.maximum(2 * highest, LEAST_CAP)
    cap = ops.reshape(ops.cast(cap, dtype), (-1, 1))
    return [logits, ops.minimum(costs, cap), cap]
