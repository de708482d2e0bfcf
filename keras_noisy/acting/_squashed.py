"""SAC's policy: a Gaussian that a `tanh` squashes into each finite range."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers, ops

from keras_noisy.envs import Actions
from keras_noisy.exploration import Context, Strategy, next_pink, restart_pink

Tensor = Any

_LEAST_LOG_STDDEV, _MOST_LOG_STDDEV = -7.0, 1.0
# A network's output of 0 is a deviation of 1, whose `tanh` covers the range about evenly.
_SHIFT = math.log(-_LEAST_LOG_STDDEV / _MOST_LOG_STDDEV)


class SquashedGaussian(keras.layers.Layer):
    """Reads an actor's outputs, and holds what else the actor learns.

    Args:
        actions: The environment's.
        example: Outputs of the actor.
        entropy_coef: Where that weight starts.
        dtype: The actor's.
    """

    #: The entropy of one entry at the least deviation. Only an action near a bound has less.
    LEAST_ENTROPY = _LEAST_LOG_STDDEV + math.log(math.tau * math.e) / 2
    #: The most entropy that the `tanh` of a Gaussian has. A uniform action has a little more.
    MOST_ENTROPY = 0.6836

    def __init__(self, actions: Actions, example: Any, entropy_coef: float, dtype: str) -> None:
        super().__init__(name="gaussian", dtype=dtype)
        size, self._finite = actions.size, _finite(actions)
        shapes = [tuple(part.shape[1:]) for part in keras.tree.flatten(example)]
        if isinstance(example, dict) or shapes not in ([(2 * size,)], [(size,)], [(size,)] * 2):
            raise ValueError(
                f"For {actions.space}, the actor must give {size} means and then as many "
                f"log-deviations: end it in `Dense({2 * size})`, or in a list of two "
                f"`Dense({size})`. Received: {keras.tree.map_structure(np.shape, example)}"
            )
        start = initializers.Constant(math.log(entropy_coef))
        self.log_entropy_coef = self.add_weight((), start, name="log_entropy_coef")
        has_own = shapes == [(size,)]
        self.log_stddev = self.add_weight((size,), "zeros", name="log_stddev") if has_own else None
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
        return self._squash(raw), ops.sum(logs - self._where_finite(log_slope, 0.0), -1)

    def _moments(self, outputs: Any) -> tuple[Tensor, Tensor]:
        parts, size = keras.tree.flatten(outputs), len(self._finite)
        if self.log_stddev is not None:
            parts.append(ops.convert_to_tensor(self.log_stddev))
        mean, spread = parts if len(parts) == 2 else (parts[0][:, :size], parts[0][:, size:])
        span = _MOST_LOG_STDDEV - _LEAST_LOG_STDDEV
        return mean, _LEAST_LOG_STDDEV + span * ops.sigmoid(spread + _SHIFT)

    def _squash(self, raw: Tensor) -> Tensor:
        return self._where_finite(ops.tanh(raw), raw)

    def _where_finite(self, values: Tensor, others: Any) -> Tensor:
        return values if self._finite.all() else ops.where(self._finite, values, others)


class SquashedSampling(Strategy):
    """Draws each action from the policy, with pink noise in some episodes and white in the rest."""

    def __init__(self, actions: Actions) -> None:
        self._finite = _finite(actions)

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        # Correlated noise on many joints tends to tip a body over, so fewer episodes get it.
        restart_pink(context, context.memory(self), envs, 1 / context.action_size**2)

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        outputs = context.outputs
        raw = outputs["mean"] + outputs["stddev"] * next_pink(context, context.memory(self))
        return np.where(self._finite, np.tanh(raw), raw)


def _finite(actions: Actions) -> np.ndarray:
    return np.isfinite(actions.low) & np.isfinite(actions.high)
