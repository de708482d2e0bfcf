"""The two forms in which a Q-network can predict a whole distribution of returns."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import Part, register
from keras_noisy.replay import Transition

Tensor = Any


class ValueDistribution(Part):
    """Gives meaning to the last axis of a network's outputs `(B, A, size)`."""

    size: int
    #: Whether the outputs are returns. Otherwise they and the loss have no units.
    in_returns = False

    def mean(self, outputs: Tensor) -> Tensor:
        """Returns the expected return of each action, `(B, A)`."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, batch: Transition, following: Tensor, scale: Tensor) -> Tensor:
        """Returns the loss of each transition, `(B,)`.

        Args:
            outputs: The network's for the action taken, `(B, size)`.
            batch: The transitions.
            following: The target network's outputs for the next action, `(B, size)`.
            scale: What the rewards, and outputs that are returns, have been divided by.
        """
        raise NotImplementedError


@register
class CategoricalValues(ValueDistribution):
    """Logits over evenly spaced returns, as in C51 (Bellemare et al., 2017).

    The range must cover the discounted returns. Training stops with a `ValueError` once the
    targets show that it does not.

    Args:
        num_atoms: The number of returns.
        v_min: The lowest.
        v_max: The highest.
    """

    def __init__(self, num_atoms: int, v_min: float, v_max: float) -> None:
        self.size = checks.integer("num_atoms", num_atoms, 2)
        self._v_min = checks.number("v_min", v_min, -math.inf)
        self._v_max = checks.number("v_max", v_max, -math.inf)
        if v_min >= v_max:
            raise ValueError(f"`v_min` must be below `v_max`. Received: {v_min} and {v_max}")

    num_atoms = property(lambda self: self.size, doc="The number of returns.")
    v_min = property(lambda self: self._v_min, doc="The lowest return.")
    v_max = property(lambda self: self._v_max, doc="The highest return.")

    def atoms(self, like: Tensor) -> np.ndarray:
        """Returns the returns that the logits stand for, in the dtype of `like`."""
        return np.linspace(self.v_min, self.v_max, self.size, dtype=ops.dtype(like))

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.sum(ops.multiply(ops.softmax(outputs), self.atoms(outputs)), axis=-1)

    def loss(self, outputs: Tensor, batch: Transition, following: Tensor, scale: Tensor) -> Tensor:
        reward = batch.reward * ops.cast(scale, batch.reward.dtype)
        target = losses.project(self.atoms(outputs), ops.softmax(following), reward, batch.discount)
        return losses.categorical_loss(outputs, target)

    def get_config(self) -> dict[str, Any]:
        return {"num_atoms": self.num_atoms, "v_min": self.v_min, "v_max": self.v_max}


@register
class QuantileValues(ValueDistribution):
    """Evenly spaced quantiles of the return, as in QR-DQN (Dabney et al., 2018).

    It needs no range of values, so it is the safer choice on a new task. The loss is the paper's,
    plus the squared error of the quantiles' mean. Without that term, an outcome that is rarer than
    the outermost quantile would hardly count, however large it is.

    Args:
        num_quantiles: The number of quantiles.
    """

    in_returns = True

    def __init__(self, num_quantiles: int) -> None:
        self.size = checks.integer("num_quantiles", num_quantiles)

    num_quantiles = property(lambda self: self.size, doc="The number of quantiles.")

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.mean(outputs, axis=-1)

    def loss(self, outputs: Tensor, batch: Transition, following: Tensor, scale: Tensor) -> Tensor:
        target = batch.reward[:, None] + batch.discount[:, None] * following
        of_quantiles = losses.quantile_loss(outputs, target, kappa=1.0)
        of_mean = losses.huber(self.mean(target) - self.mean(outputs), None)
        # The first term sums over the quantiles, and counts half of each one's error on average.
        return of_quantiles + self.size / 2 * of_mean

    def get_config(self) -> dict[str, Any]:
        return {"num_quantiles": self.size}
