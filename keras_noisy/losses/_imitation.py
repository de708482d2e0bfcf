"""Losses for imitating a teacher. The teacher's values are costs: lower is better."""

from keras import ops

from keras_noisy.losses._policy import categorical_log_probability, log_policy
from keras_noisy.losses._shapes import Tensor, with_rank


def any_good_action_loss(
    logits: Tensor,
    costs: Tensor,
    mask: Tensor | None = None,
    dead_end_cost: Tensor = 500.0,
    tolerance: float = 0.01,
) -> Tensor:
    """Returns the cross-entropy `(B,)` with a uniform label on the good actions, or 0 if none is.

    Args:
        logits: `(B, A)`. The softmax covers the legal actions.
        costs: The teacher's cost of each action, `(B, A)`.
        mask: True for each legal action, `(B, A)`.
        dead_end_cost: Costs are capped at it, and no action that reaches it is good. A number,
            or `(B,)`.
        tolerance: A good action costs less than the cheapest legal action plus this.
    """
    logits, costs, cap = _capped(logits, costs, mask, dead_end_cost)
    good = ops.logical_and(costs < cap, costs - ops.min(costs, -1, keepdims=True) < tolerance)
    total = ops.sum(ops.where(good, -log_policy(logits, mask), 0), -1)
    return total / ops.maximum(ops.sum(ops.cast(good, total.dtype), -1), 1)


def single_action_loss(logits: Tensor, action: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns the cross-entropy `(B,)` of `logits (B, A)` with the teacher's `action (B,)`."""
    return -categorical_log_probability(logits, action, mask)


def max_advantage_loss(
    logits: Tensor, costs: Tensor, mask: Tensor | None = None, dead_end_cost: Tensor = 500.0
) -> Tensor:
    """Returns how much more the policy's action costs than the best, in expectation, `(B,)`.

    The arguments are those of `any_good_action_loss`.
    """
    logits, costs, _ = _capped(logits, costs, mask, dead_end_cost)
    regret = costs - ops.min(costs, -1, keepdims=True)
    return ops.sum(ops.exp(log_policy(logits, mask)) * regret, -1)


def _capped(logits: Tensor, costs: Tensor, mask: Tensor | None, cap: Tensor) -> list[Tensor]:
    """Returns the logits, the costs with each illegal action at the cap, and the cap."""
    logits, costs = with_rank(2, logits=logits, costs=costs)
    if logits.shape[1] != costs.shape[1]:
        raise ValueError(
            f"`costs` must have the shape of `logits`, {tuple(logits.shape)}. "
            f"Received: shape {tuple(costs.shape)}"
        )
    cap = ops.reshape(ops.cast(cap, logits.dtype), (-1, 1))
    costs = ops.minimum(ops.cast(costs, logits.dtype), cap)
    return [logits, costs if mask is None else ops.where(ops.cast(mask, "bool"), costs, cap), cap]
