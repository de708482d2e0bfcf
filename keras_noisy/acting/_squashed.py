"""SAC's policy: a Gaussian that a `tanh` squashes into each finite range."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers, ops

from keras_noisy.actions import BoxActions
from keras_noisy.exploration import Context, Strategy, next_pink, restart_pink

Tensor = Any

_LEAST_LOG_STDDEV = -7.0
_MOST_LOG_STDDEV = 1.0
# A network's output of 0 is a deviation of 1, whose `tanh` covers the range about evenly.
_SHIFT = math.log(-_LEAST_LOG_STDDEV / _MOST_LOG_STDDEV)


class SquashedGaussian(keras.layers.Layer):
    """Reads an actor's outputs, and holds what else the actor learns.

    Args:
        actions: The environment's actions.
        example: Outputs of the actor, whose shapes say which form it has.
        entropy_coef: Where the learned weight of the entropy starts.
        dtype: That of the actor's weights.
    """

    #: The entropy of one entry at the least deviation. Only an action near a bound has less.
    LEAST_ENTROPY = _LEAST_LOG_STDDEV + math.log(math.tau * math.e) / 2
    #: The most entropy that the `tanh` of a Gaussian has. A uniform action has a little more.
    MOST_ENTROPY = 0.6836

    def __init__(self, actions: BoxActions, example: Any, entropy_coef: float, dtype: str) -> None:
        super().__init__(name="gaussian", dtype=dtype)
        size = actions.size
        self._is_bounded = actions.is_bounded
        shapes = [tuple(part.shape[1:]) for part in keras.tree.flatten(example)]
        if isinstance(example, dict) or shapes not in ([(2 * size,)], [(size,)], [(size,)] * 2):
            raise ValueError(
                f"For {actions.space}, the actor must give {size} means and then as many "
                f"log-deviations: end it in `Dense({2 * size})`, or in a list of two "
                f"`Dense({size})`. Received: {keras.tree.map_structure(np.shape, example)}"
            )
        start = initializers.Constant(math.log(entropy_coef))
        self.log_entropy_coef = self.add_weight((), start, name="log_entropy_coef")
        self.log_stddev = None
        if shapes == [(size,)]:  # The actor gives means alone.
            self.log_stddev = self.add_weight((size,), "zeros", name="log_stddev")
        self.built = True

    def decide(self, outputs: Any) -> dict[str, Tensor]:
        mean, log_stddev = self._moments(outputs)
        return {"action": self._squash(mean), "mean": mean, "stddev": ops.exp(log_stddev)}

    def sample(self, outputs: Any, normal: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the actions for standard normal draws, and their log-density `(B,)`."""
        mean, log_stddev = self._moments(outputs)
        normal = ops.cast(normal, mean.dtype)
        raw = mean + ops.exp(log_stddev) * normal
        log_slope = 2 * (math.log(2) - raw - ops.softplus(-2 * raw))  # log(tanh'(raw))
        logs = -0.5 * (ops.square(normal) + math.log(math.tau)) - log_stddev
        return self._squash(raw), ops.sum(logs - self._where_bounded(log_slope, 0.0), -1)

    @staticmethod
    def stddev_of(spread: np.ndarray) -> np.ndarray:
        """Returns the deviation that an actor's outputs stand for, in NumPy."""
        share = (1 + np.tanh((spread + _SHIFT) / 2)) / 2
        return np.exp(_LEAST_LOG_STDDEV + (_MOST_LOG_STDDEV - _LEAST_LOG_STDDEV) * share)

    def _moments(self, outputs: Any) -> tuple[Tensor, Tensor]:
        """Returns the mean and the log-deviation of the Gaussian, before the `tanh`."""
        parts = keras.tree.flatten(outputs)
        if self.log_stddev is not None:
            parts.append(ops.convert_to_tensor(self.log_stddev))
        if len(parts) == 1:
            size = len(self._is_bounded)
            parts = [parts[0][:, :size], parts[0][:, size:]]
        mean, spread = parts
        span = _MOST_LOG_STDDEV - _LEAST_LOG_STDDEV
        return mean, _LEAST_LOG_STDDEV + span * ops.sigmoid(spread + _SHIFT)

    def _squash(self, raw: Tensor) -> Tensor:
        return self._where_bounded(ops.tanh(raw), raw)

    def _where_bounded(self, values: Tensor, others: Any) -> Tensor:
        if self._is_bounded.all():
            return values
        return ops.where(self._is_bounded, values, others)


class SquashedSampling(Strategy):
    """Draws each action from the policy, with pink noise in some episodes and white in the rest."""

    def __init__(self, actions: BoxActions) -> None:
        self._is_bounded = actions.is_bounded

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        # Correlated noise on many joints tends to tip a body over, so fewer episodes get it.
        size = context.action_size
        restart_pink(context, context.memory(self), envs, share=1 / size**2, size=size)

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        outputs = context.outputs
        raw = outputs["mean"] + outputs["stddev"] * next_pink(context, context.memory(self))
        return np.where(self._is_bounded, np.tanh(raw), raw)
