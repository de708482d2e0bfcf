"""Continuous actions, and the distributions over them."""

from typing import Any

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

from keras_noisy import losses
from keras_noisy._common.checks import LARGEST_VALUE
from keras_noisy.actions._actions import Actions, Reference, share_of
from keras_noisy.actions._distribution import Distribution
from keras_noisy.actions._hand_over import read_as_actions

Tensor = Any

# The tolerance for being at a bound, since converting to the environment's units and back rounds.
_ROUNDING = 1e-5


class BoxActions(Actions):
    """A `Box` of floats. The network's form is `(B, d)`.

    Attributes:
        is_bounded: For each entry, whether both of its bounds are finite.
        low, high: The bounds in the network's form: -1 and 1, or else the environment's own.
        scale, offset: The environment's action is `action * scale + offset`.
    """

    space_class = spaces.Box
    continuous = True
    description = "a Box of actions"
    suitable_agents = "`kn.agents.NAF` or `SAC`"
    output_name = "actions"

    def __init__(self, space: spaces.Box) -> None:
        low = np.ravel(space.low).astype(np.float64)
        high = np.ravel(space.high).astype(np.float64)
        super().__init__(space, shape=low.shape, dtype=np.float32, size=len(low), choices=[])
        # Users write "unbounded" as the largest float too. Scaling by that would overflow.
        low = np.where(low <= -LARGEST_VALUE, -np.inf, low)
        high = np.where(high >= LARGEST_VALUE, np.inf, high)
        self.is_bounded = np.isfinite(low) & np.isfinite(high)
        self.low = np.where(self.is_bounded, -1, low).astype(np.float32)
        self.high = np.where(self.is_bounded, 1, high).astype(np.float32)
        # An entry without two bounds is not scaled.
        low = np.where(self.is_bounded, low, -1)
        high = np.where(self.is_bounded, high, 1)
        self.scale = ((high - low) / 2).astype(space.dtype)
        self.offset = ((high + low) / 2).astype(space.dtype)

    @classmethod
    def takes(cls, space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"

    def require_finite_bounds(self) -> None:
        if not self.is_bounded.all():
            raise ValueError(
                "Each action needs two finite bounds, since the agent explores between them. Give "
                "the action space the lowest and the highest value that could be worth trying. "
                f"Received: {self.space}"
            )

    def to_env(self, actions: np.ndarray) -> Any:
        space = self.space
        actions = (actions * self.scale + self.offset).reshape(-1, *space.shape)
        return np.minimum(np.maximum(actions, space.low), space.high, dtype=space.dtype)

    def from_env(self, actions: Any) -> np.ndarray:
        centred = self._flat_rows(actions) - self.offset
        return (centred / np.where(self.scale == 0, 1, self.scale)).astype(self.dtype)

    def clip(self, actions: np.ndarray) -> np.ndarray:
        return np.clip(actions, self.low, self.high)

    def adopt_network(self, network: keras.Model) -> None:
        read_as_actions(network)

    def policy_distribution(self, log_stddev: float, dtype: str) -> Distribution:
        return DiagonalGaussian(self, log_stddev, dtype)

    def imitation_distribution(self) -> Distribution:
        return Deterministic()

    def to_env_tensor(self, actions: Tensor, is_valid: Tensor | None, has_float64: bool) -> Tensor:
        space = self.space
        dtype = "float64" if space.dtype == np.float64 and has_float64 else "float32"
        low, high = _bounds_within(space.low.ravel(), space.high.ravel(), dtype)
        actions = ops.multiply(ops.cast(actions, dtype), self.scale.astype(dtype))
        actions = ops.add(actions, self.offset.astype(dtype))
        actions = ops.minimum(ops.maximum(actions, low), high)
        if is_valid is not None:
            actions = ops.where(is_valid, actions, self.no_action().ravel().astype(dtype))
        return ops.cast(ops.reshape(actions, (-1, *space.shape)), space.dtype.name)

    def no_action(self) -> np.ndarray:
        return np.full(self.space.shape, np.nan, self.space.dtype)

    def contains(self, actions: np.ndarray) -> np.ndarray:
        return (actions >= self.space.low) & (actions <= self.space.high)

    def differences(self, found: np.ndarray, reference: Reference) -> np.ndarray:
        found = found.reshape(len(found), -1)
        wanted = reference.actions.reshape(len(found), -1)
        largest = np.maximum(1, np.abs(wanted).max(axis=0))
        half_ranges = np.where(self.is_bounded, self.scale, largest)
        # The space's own dtype may have no value between the two.
        gaps = np.abs(found.astype(np.float64) - wanted) - np.spacing(np.abs(wanted))
        return share_of(gaps, 2 * half_ranges.astype(np.float64))


class Gaussian(keras.layers.Layer):
    """Holds a Gaussian policy's learned log-deviation. Weight files use the class's name."""

    def __init__(self, size: int, log_stddev: float, dtype: str) -> None:
        super().__init__(name="gaussian", dtype=dtype)
        start = keras.initializers.Constant(log_stddev)
        self.log_stddev = self.add_weight(name="log_stddev", shape=(size,), initializer=start)
        self.built = True


class DiagonalGaussian(Distribution):
    """A Gaussian around the outputs. Its deviation is learned, and ignores the state."""

    layer: Gaussian

    def __init__(self, actions: BoxActions, log_stddev: float, dtype: str) -> None:
        self.layer = Gaussian(actions.size, log_stddev, dtype)
        self._low = actions.low + _ROUNDING
        self._high = actions.high - _ROUNDING

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        return {"action": outputs, "stddev": ops.exp(self.layer.log_stddev)}

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def sample(self, decided: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
        return decided["action"] + decided["stddev"] * drawn

    def log_probability(self, outputs: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        log_stddev = self.layer.log_stddev
        return losses.gaussian_log_probability(outputs, log_stddev, action, self._low, self._high)

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        log_stddev = ops.cast(self.layer.log_stddev, outputs.dtype)
        return losses.gaussian_entropy(ops.zeros_like(outputs) + log_stddev)

    def overshoot(self, outputs: Tensor) -> Tensor:
        low = ops.cast(self._low, outputs.dtype)
        high = ops.cast(self._high, outputs.dtype)
        nearest = ops.stop_gradient(ops.minimum(ops.maximum(outputs, low), high))
        return ops.sum(ops.square(outputs - nearest), -1)


class Deterministic(Distribution):
    """The outputs are the action. It copies a teacher's action by squared error."""

    is_random = False

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        return {"action": outputs}

    def imitation_loss(self, outputs: Tensor, labels: Any, mask: Tensor | None) -> Tensor:
        return ops.mean(ops.square(outputs - ops.cast(labels.action, outputs.dtype)), -1)


def _bounds_within(low: np.ndarray, high: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Rounds bounds inwards to `dtype`, so that a clipped action lies in its space."""
    with np.errstate(over="ignore"):
        near_low = low.astype(dtype)
        near_high = high.astype(dtype)
    return (
        np.where(near_low < low, np.nextafter(near_low, np.inf), near_low),
        np.where(near_high > high, np.nextafter(near_high, -np.inf), near_high),
    )
