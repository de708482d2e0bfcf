"""State values from a least-squares fit."""

import math
from typing import Any

import tensorflow as tf

from keras_noisy import losses
from keras_noisy.envs import Spaces
from keras_noisy.networks import encoded_shape, one_hot

# The fit's cost grows with the cube of this.
_MOST_ENTRIES = 1000
# On standardised features: enough to make the fit unique, and too small to bias it.
_RIDGE = 1e-5


class LinearBaseline:
    """A least-squares fit of a rollout's own returns (Duan et al., 2016). It keeps no state.

    Its features are the observation, its square, and the first three powers of the time step.
    """

    def __init__(self, spaces: Spaces, gamma: float) -> None:
        self._spaces = spaces
        self._gamma = gamma
        entries = sum(math.prod(encoded_shape(leaf)) for leaf in spaces.leaves)
        if entries > _MOST_ENTRIES:
            raise ValueError(
                f"`baseline='linear'` takes observations of up to {_MOST_ENTRIES:,} numbers, and "
                f"these have {entries:,}. Use `baseline='network'`."
            )

    def values(self, rollout: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the value of each step's observation, and that of its next observation."""
        reward = _column(rollout.reward)
        valid = _column(rollout.valid)
        terminated = _column(rollout.terminated)
        truncated = _column(rollout.truncated)
        time = _column(rollout.episode_step)
        now = self._features(rollout.observation, time)
        following = self._features(rollout.next_observation, time + 1)
        count = tf.reduce_sum(valid)
        mean = tf.reduce_sum(now * valid, 0) / count
        variance = tf.reduce_sum(tf.square(now - mean) * valid, 0) / count
        varies = variance > 1e-20 * tf.square(mean)
        scale = tf.where(varies, tf.math.rsqrt(variance), tf.zeros_like(variance))
        now = tf.concat([(now - mean) * scale, valid], 1)
        following = tf.concat([(following - mean) * scale, valid], 1)

        # A return that was cut short ends in the baseline's own value, which is linear in the
        # coefficients too. So the discounted features at the cut move to the left-hand side.
        goes_on = self._gamma * (1 - terminated)
        terms = tf.concat([reward, goes_on * truncated * following], 1)
        sums = losses.discounted_returns(terms, goes_on * (1 - truncated) * tf.ones_like(terms))
        returns = sums[:, :1]
        design = (now - sums[:, 1:]) * valid
        gram = tf.matmul(design, design, transpose_a=True)
        gram += _RIDGE * count * tf.eye(design.shape[1], dtype=tf.float64)
        moments = tf.matmul(design, returns, transpose_a=True)
        coefficients = tf.linalg.cholesky_solve(tf.linalg.cholesky(gram), moments)
        return (now @ coefficients)[:, 0], (following @ coefficients)[:, 0]

    def _features(self, observation: Any, time: tf.Tensor) -> tf.Tensor:
        features = [time, time**2, time**3]
        for leaf in self._spaces.leaves:
            values = tf.reshape(tf.cast(leaf.pick(observation), tf.float64), (time.shape[0], -1))
            if leaf.choices:
                values = tf.cast(values - leaf.space.start.ravel(), tf.int32)
                features.append(tf.cast(one_hot(values, leaf.choices), tf.float64))
            else:
                features += [values, tf.square(values)]
        return tf.concat(features, 1)


def _column(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, tf.float64)[:, None]
