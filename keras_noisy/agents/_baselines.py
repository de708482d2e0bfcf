"""The state values that advantages are measured from."""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_noisy import losses
from keras_noisy.agents._encoder import encoded_shape, one_hot
from keras_noisy.agents._policy import Policy
from keras_noisy.envs._spaces import Spaces
from keras_noisy.runtime._burst import Tensors

Tensor = Any

# The fit's cost grows with the cube of this.
_MOST_ENTRIES = 1000
# On standardised features: enough to make the fit unique, and too little to bias it.
_RIDGE = 1e-5


class NetworkBaseline:
    """A value network, which is trained beside the policy. Its noisy layers use their means."""

    def __init__(self, network: keras.Model, policy: Policy) -> None:
        self._network, self._spaces = network, policy.spaces
        self._runner = Policy(network, policy.spaces, policy.decide, policy.normalizer)
        if self._runner.output_shapes not in ([], [1]):
            raise ValueError(
                f"The value network '{network.name}' must give one value, of shape (None, 1). End "
                f"it in `Dense(1)`. Received, after the batch axis: {self._runner.output_shapes}"
            )
        shared = {id(weight) for weight in policy.network.weights}
        self._shared = [weight for weight in network.weights if id(weight) in shared]

    def __call__(self, leaves: list[Tensor]) -> Tensor:
        with tf.name_scope("baseline"):
            return ops.reshape(self._runner.forward(leaves)[0], (-1,))

    def values(self, rollout: Tensors) -> tuple[Tensor, Tensor]:
        """Returns the value of each step's observation, and that of its next observation."""
        spaces = self._spaces
        now, following = (
            self([rollout[name] for name in names[: len(spaces.leaves)]])
            for names in (spaces.fields, spaces.next_fields)
        )
        return now, following

    def penalties(self) -> list[Tensor]:
        """Returns the regularizer losses of the last call, less those that the policy counts."""
        counted = [w.regularizer(w) for w in self._shared if w.trainable and w.regularizer]
        return [*self._network.losses, *(-penalty for penalty in counted)]


class LinearBaseline:
    """A least-squares fit of a rollout's own returns (Duan et al., 2016). It keeps no state.

    Its features are the observation, its square, and the first three powers of the time step.
    """

    def __init__(self, spaces: Spaces, gamma: float) -> None:
        self._spaces, self._gamma = spaces, gamma
        entries = sum(math.prod(encoded_shape(leaf)) for leaf in spaces.leaves)
        if entries > _MOST_ENTRIES:
            raise ValueError(
                f"`baseline='linear'` takes observations of up to {_MOST_ENTRIES:,} numbers, and "
                f"these have {entries:,}. Use `baseline='network'`."
            )

    def values(self, rollout: Tensors) -> tuple[Tensor, Tensor]:
        """As `NetworkBaseline.values`."""
        reward, valid, terminated, truncated, time = (
            tf.cast(rollout[name], tf.float64)[:, None]
            for name in ("reward", "valid", "terminated", "truncated", "episode_step")
        )
        now = self._features(rollout, self._spaces.fields, time)
        following = self._features(rollout, self._spaces.next_fields, time + 1)
        count = tf.reduce_sum(valid)
        mean = tf.reduce_sum(now * valid, 0) / count
        variance = tf.reduce_sum(tf.square(now - mean) * valid, 0) / count
        varies = variance > 1e-20 * tf.square(mean)
        scale = tf.where(varies, tf.math.rsqrt(variance), tf.zeros_like(variance))
        now, following = (tf.concat([(x - mean) * scale, valid], 1) for x in (now, following))

        # A return that was cut short ends in the baseline's own value, which is linear in the
        # coefficients too. So the discounted features at the cut move to the left-hand side.
        goes_on = self._gamma * (1 - terminated)
        terms = tf.concat([reward, goes_on * truncated * following], 1)
        sums = losses.discounted_returns(terms, goes_on * (1 - truncated) * tf.ones_like(terms))
        returns, design = sums[:, :1], (now - sums[:, 1:]) * valid
        gram = tf.matmul(design, design, transpose_a=True)
        gram += _RIDGE * count * tf.eye(design.shape[1], dtype=tf.float64)
        moments = tf.matmul(design, returns, transpose_a=True)
        coefficients = tf.linalg.cholesky_solve(tf.linalg.cholesky(gram), moments)
        return (now @ coefficients)[:, 0], (following @ coefficients)[:, 0]

    def _features(self, rollout: Tensors, names: list[str], time: Tensor) -> Tensor:
        features = [time, time**2, time**3]
        for leaf, name in zip(self._spaces.leaves, names, strict=False):
            values = tf.reshape(tf.cast(rollout[name], tf.float64), (time.shape[0], -1))
            if leaf.choices:
                values = tf.cast(values - leaf.space.start.ravel(), tf.int32)
                features.append(tf.cast(one_hot(values, leaf.choices), tf.float64))
            else:
                features += [values, tf.square(values)]
        return tf.concat(features, 1)
