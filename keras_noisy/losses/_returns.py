"""Returns and advantages, with time as the first axis."""

import numpy as np
from keras import ops

from keras_noisy.losses._shapes import Tensor, alike


def discounted_returns(reward: Tensor, discount: Tensor) -> Tensor:
    """Returns `G[t] = reward[t] + discount[t] * G[t + 1]`, where `G` is 0 after the last step.

    Both are `(T, ...)`. Make `discount` 0 where an episode ends.
    """
    total, factor = alike(reward=reward, discount=discount)
    if not total.shape or total.shape[0] is None:
        raise ValueError(f"`reward` needs a time axis of known length. Received: {total.shape}")

    def later(values: Tensor, steps: int) -> Tensor:
        return ops.concatenate([values[steps:], ops.zeros_like(values[:steps])])

    # Each pass doubles the number of steps summed, so 1,024 steps take ten passes.
    reach = 1
    while reach < total.shape[0]:
        total = total + factor * later(total, reach)
        factor = factor * later(factor, reach)
        reach *= 2
    return total


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Returns GAE (Schulman et al., 2016), with no gradient. Add `value` for the value's target.

    All arrays are `(T, ...)`. `next_value` is the value of each step's real next observation. It
    is used unless the step `terminated`, so a truncated or unfinished episode is bootstrapped.

    Examples:
        >>> no = [False, False]
        >>> kn.losses.generalized_advantages([1, 1], [0, 0], [0, 10], no, no, 0.5, 1).numpy()
        array([4., 6.], dtype=float32)
    """
    value, next_value, reward, terminated, truncated = alike(
        value=value,
        next_value=next_value,
        reward=reward,
        terminated=terminated,
        truncated=truncated,
    )
    error = reward + gamma * (1 - terminated) * next_value - value
    discount = gamma * gae_lambda * (1 - terminated) * (1 - truncated)
    return ops.stop_gradient(discounted_returns(error, discount))


def standardize(values: Tensor, valid: Tensor | None = None) -> Tensor:
    """Shifts and scales `values` to mean 0 and standard deviation 1. Equal values become 0.

    Entries where `valid` is false do not count, and become 0.
    """
    values, valid = alike(values=values, valid=ops.ones_like(values) if valid is None else valid)
    count = ops.maximum(ops.sum(valid), 1)
    mean = ops.sum(values * valid) / count
    centred = (values - mean) * valid
    deviation = ops.sqrt(ops.sum(ops.square(centred)) / count)
    # Do not amplify differences that are only the rounding error of the mean.
    rounding = 16 * float(np.finfo("float32").eps) * ops.abs(mean)
    return ops.where(deviation > rounding, centred / (deviation + 1e-8), ops.zeros_like(values))
