"""Log-probabilities, entropies and policy-gradient losses."""

import math

import tensorflow as tf
from keras import ops

from keras_noisy.losses._shapes import Tensor, alike, with_rank
from keras_noisy.losses._td import mask_illegal, select

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
# Past this many standard deviations a series replaces erfc, which underflows at 13 in float32.
_FAR = 10.0


def log_policy(logits: Tensor, mask: Tensor | None) -> Tensor:
    [logits] = with_rank(2, logits=logits)
    return ops.log_softmax(mask_illegal(logits, mask))


def categorical_log_probability(
    logits: Tensor, action: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Returns `log softmax(logits)[action]`, `(B,)`. The softmax covers the legal actions."""
    return select(log_policy(logits, mask), action)


def categorical_entropy(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns the entropy `(B,)` of the softmax over the legal entries of `logits (B, A)`."""
    logs = log_policy(logits, mask)
    return -ops.sum(ops.exp(logs) * logs, axis=-1)


def gaussian_log_probability(
    mean: Tensor,
    log_stddev: Tensor,
    action: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
) -> Tensor:
    """Returns the log-density `(B,)` of `action (B, d)` under a diagonal Gaussian.

    Args:
        mean: `(B, d)`.
        log_stddev: `(d,)` or `(B, d)`.
        action: `(B, d)`.
        low: Where actions are clipped from below, `(d,)`. An entry at or past a bound gets the
            probability of the whole tail (Fujita and Maeda, 2018), so that the gradient is right
            for a clipped action.
        high: Where they are clipped from above.
    """
    mean, action = alike(mean=with_rank(2, mean=mean)[0], action=action)
    log_stddev = ops.cast(log_stddev, mean.dtype)
    outward = ops.zeros_like(mean)  # The direction of the tail, for an entry that is clipped.
    for bound, sign in ((low, -1.0), (high, 1.0)):
        if bound is not None:
            bound = ops.cast(bound, mean.dtype)
            clipped = sign * action >= sign * bound
            action = ops.where(clipped, bound, action)
            outward = ops.where(clipped, sign, outward)
    z = (action - mean) * ops.exp(-log_stddev)
    logs = -0.5 * ops.square(z) - log_stddev - _LOG_SQRT_TAU
    if low is not None or high is not None:
        logs = ops.where(outward == 0, logs, _log_tail(outward * z))
    return ops.sum(logs, axis=-1)


def gaussian_entropy(log_stddev: Tensor) -> Tensor:
    """Returns the entropy of a diagonal Gaussian, summed over the last axis of `log_stddev`."""
    return ops.sum(ops.add(log_stddev, 0.5 + _LOG_SQRT_TAU), axis=-1)


def policy_gradient_loss(log_probability: Tensor, advantage: Tensor) -> Tensor:
    """Returns `-log_probability * advantage`, each `(B,)`. The advantage gets no gradient."""
    log_probability, advantage = alike(log_probability=log_probability, advantage=advantage)
    return -log_probability * ops.stop_gradient(advantage)


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip_range: float = 0.2) -> Tensor:
    """Returns PPO's `-min(ratio * advantage, clip(ratio, 1 ± clip_range) * advantage)`, `(B,)`.

    `ratio` is an action's current probability divided by its probability when it was taken.
    """
    ratio, advantage = alike(ratio=ratio, advantage=advantage)
    advantage = ops.stop_gradient(advantage)
    limit = ops.where(advantage > 0, 1 + clip_range, 1 - clip_range)
    limit = ops.cast(limit, ratio.dtype)
    return -ops.where(ratio * advantage <= limit * advantage, ratio, limit) * advantage


def _log_tail(z: Tensor) -> Tensor:
    """Returns `log P(Z > z)` for a standard normal `Z`. Neither branch gives a NaN gradient."""
    near = ops.minimum(z, _FAR)
    far = ops.maximum(z, _FAR)
    series = -0.5 * ops.square(far) - ops.log(far) - _LOG_SQRT_TAU - 1 / (ops.square(far) + 2.5)
    return ops.where(z < _FAR, ops.log(0.5 * tf.math.erfc(near / math.sqrt(2))), series)
