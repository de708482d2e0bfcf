"""Temporal-difference targets and errors."""

import tensorflow as tf
from keras import ops

from keras_noisy.losses._shapes import Tensor, with_rank

# Finite, so that a row with no legal action gives no NaN in a softmax or its gradient.
_ILLEGAL = -1e30
_LOWEST_LEGAL = -1e29


def mask_illegal(values: Tensor, mask: Tensor | None) -> Tensor:
    """Returns `values (B, A)` with a huge negative number wherever `mask` is false.

    Every legal entry ends up above that number, even one that was minus infinity.
    """
    if mask is None:
        return values
    # Unlike a maximum, this keeps a NaN in every runtime.
    values = ops.where(ops.less(values, _LOWEST_LEGAL), _LOWEST_LEGAL, values)
    return ops.where(ops.cast(mask, "bool"), values, _ILLEGAL)


def best_action(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns the index `(B,)` of the highest legal entry of `values (B, A)`."""
    values = mask_illegal(values, mask)
    # On floats, Keras's argmax adds bitwise ops, which are slow and which LiteRT cannot run.
    if tf.is_tensor(values):
        return tf.argmax(values, -1, tf.int32)
    is_best = ops.equal(values, ops.max(values, axis=-1, keepdims=True))
    return ops.argmax(ops.cast(is_best, "int32"), axis=-1)


def select(values: Tensor, action: Tensor) -> Tensor:
    """Returns `values[i, action[i]]` for `values (B, A, ...)` and `action (B,)`."""
    [action] = with_rank(1, action=action)
    values = ops.convert_to_tensor(values)
    # A masked sum, because the gradient of a gather is a scatter, which is slow under XLA.
    chosen = ops.equal(ops.cast(action, "int32")[:, None], ops.arange(values.shape[1]))
    chosen = ops.reshape(chosen, (-1, values.shape[1]) + (1,) * (len(values.shape) - 2))
    return ops.sum(ops.where(chosen, values, ops.zeros_like(values)), axis=1)


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """Returns `reward + discount * next_value`, each `(B,)`, with no gradient."""
    reward, discount, next_value = with_rank(
        1, reward=reward, discount=discount, next_value=next_value
    )
    return ops.stop_gradient(ops.add(reward, ops.multiply(discount, next_value)))


def huber(error: Tensor, delta: float | None = 1.0) -> Tensor:
    """Returns `error**2 / 2` up to `delta`, and is linear beyond. `None` is always quadratic."""
    if delta is None:
        return 0.5 * ops.square(error)
    size = ops.abs(error)
    return ops.where(size <= delta, 0.5 * ops.square(error), delta * (size - 0.5 * delta))


def conservative_penalty(values: Tensor, action: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns CQL's `logsumexp(values) - values[action]` over the legal actions, `(B,)`.

    It lowers the values of actions that are absent from the data set (Kumar et al., 2020).
    """
    [values] = with_rank(2, values=values)
    return -select(ops.log_softmax(mask_illegal(values, mask)), action)


def munchausen_bonus(
    values: Tensor, action: Tensor, temperature: float, mask: Tensor | None = None
) -> Tensor:
    """Returns `temperature * log pi(action)`, and at least -1, `(B,)`, with no gradient.

    `pi` is the softmax of the legal `values / temperature`. Added to a reward, the bonus widens the
    gap between the best action and the others (Vieillard et al., 2020).
    """
    [values] = with_rank(2, values=values)
    log_policy = ops.log_softmax(mask_illegal(values / temperature, mask))
    return ops.stop_gradient(ops.maximum(temperature * select(log_policy, action), -1.0))


def soft_bonus(values: Tensor, temperature: float, mask: Tensor | None = None) -> Tensor:
    """Returns how far the soft maximum of the legal `values (B, A)` exceeds their maximum."""
    [values] = with_rank(2, values=values)
    log_policy = ops.log_softmax(mask_illegal(values / temperature, mask))
    return ops.stop_gradient(-temperature * ops.max(log_policy, axis=-1))


def weighted_mean(loss: Tensor, weight: Tensor | None = None) -> Tensor:
    """Returns the mean of `loss * weight`, each `(B,)`."""
    [loss] = with_rank(1, loss=loss)
    if weight is not None:
        loss = ops.multiply(loss, with_rank(1, weight=weight)[0])
    return ops.mean(loss)
