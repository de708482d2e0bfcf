"""Standardises observations outside a network, for `normalize_observations=True`."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from gymnasium.spaces import Box
from keras import ops

from keras_noisy.envs import Spaces
from keras_noisy.networks._units import MOST_DEVIATIONS


class Normalizer(keras.layers.Layer):
    """Standardises each entry of an observation's `Box` parts by its running mean and variance.

    `epsilon` is added to the variance. It depends on the units, so it is 0 unless the agent's
    file gives another.
    """

    def __init__(self, spaces: Spaces, epsilon: float) -> None:
        super().__init__(name="normalizer", dtype="float32", trainable=False)
        self._columns, self._epsilon, size = {}, epsilon, 0
        for index, leaf in enumerate(spaces.leaves):
            if isinstance(leaf.space, Box) and leaf is not spaces.mask_leaf:
                self._columns[index] = size, size + math.prod(leaf.space.shape)
                size = self._columns[index][1]
        if not size:
            raise ValueError(
                "`normalize_observations` needs an observation with a Box in it. "
                f"Received: {spaces.observation_space}"
            )
        # In float32, the mean would stop moving late in a long run.
        self.mean = self.add_weight((size,), "zeros", "float64", name="mean")
        self.variance = self.add_weight((size,), "ones", "float64", name="variance")
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", dtype="int64")
        self.trainable, self.built = False, True

    def standardize(self, index: int, values: Any, shape: tuple[int, ...], frozen: bool) -> Any:
        """Standardises leaf `index`. `frozen` uses the current statistics as constants."""
        if index not in self._columns:
            return values
        mean, variance = (x.value[slice(*self._columns[index])] for x in (self.mean, self.variance))
        variance += self._epsilon
        scale = ops.cast(variance > 0, "float64") / ops.sqrt(ops.where(variance > 0, variance, 1))
        mean, scale = (ops.reshape(ops.cast(x, "float32"), shape) for x in (mean, scale))
        if frozen:
            mean, scale = mean.numpy(), scale.numpy()
        standard = ops.multiply(ops.subtract(ops.cast(values, "float32"), mean), scale)
        return ops.clip(standard, -MOST_DEVIATIONS, MOST_DEVIATIONS)

    def start(self, leaves: Sequence[np.ndarray]) -> None:
        """Initialises empty statistics from a batch, without adding it to the count."""
        if not self.count.numpy():
            self.update(leaves)
            self.count.assign(0)

    def update(self, leaves: Sequence[np.ndarray]) -> None:
        """Updates the statistics with a batch of each leaf."""
        count = len(leaves[0])
        if not count:
            return
        batch = np.concatenate(
            [leaves[i].reshape(count, -1) for i in self._columns], 1, dtype=float
        )
        mean, variance, seen = self.get_weights()
        mean = mean if seen else batch.mean(0)
        share, shift = count / (int(seen) + count), batch.mean(0) - mean
        variance = (1 - share) * (variance + share * shift**2) + share * batch.var(0)
        self.set_weights([mean + share * shift, variance, np.asarray(seen + count)])
