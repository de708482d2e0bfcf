"""Layers that scale a default network's observations and returns.

Each keeps its running statistics in one weight, so that they are saved and copied with the network.
No absolute constant, such as an epsilon, is applied to an unscaled value, so scaling the units by a
power of two leaves the network's internal values bit-identical.
"""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_noisy import saving
from keras_noisy._common.parts import register
from keras_noisy.layers import is_graph_model

Tensor = Any

#: Clip at this many standard deviations, so a near-constant entry cannot swamp the network later.
MOST_DEVIATIONS = 10.0
# Values are clipped to this many standard deviations before they enter the statistics, so that one
# outlier does not shrink an entry permanently.
_OUTLIER_DEVIATIONS, _FEWEST_VALUES = 100.0, 8
# The return scale as a fraction of the returns' spread. A network then resolves small differences
# between actions, and still reaches the extremes within some hundreds of updates.
_SHARE_OF_SPREAD = 0.1
# The spread is at least the largest return divided by this (Lee et al., 2025).
_MOST_SPREADS = 5.0
#: The size of the unseen reward that `min_return_scale="auto"` expects.
EXPECTED_REWARD = 1.0
# The number of initial steps that decide whether all rewards are equal, and whether they are rare.
_FIRST_STEPS = 1000

_SCALED: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar(
    "keras_noisy_scaled", default=frozenset()
)


@contextlib.contextmanager
def in_scaled_units(layers: Iterable["ReturnScale"]) -> Iterator[None]:
    """Within the block, these layers output returns divided by their scale, as a loss needs."""
    token = _SCALED.set(frozenset(map(id, layers)))
    try:
        yield
    finally:
        _SCALED.reset(token)


class _Running(keras.layers.Layer):
    """Holds statistics, and never computes in half precision. A negative count freezes them."""

    def __init__(self, start: np.ndarray, **kwargs: Any) -> None:
        super().__init__(**{"dtype": keras.config.dtype_policy().variable_dtype} | kwargs)
        self.statistics = self.add_weight(start.shape, "zeros", trainable=False, name="statistics")
        self.statistics.assign(start)
        self.built = True

    def read(self) -> np.ndarray:
        return np.array(self.statistics.numpy(), np.float64)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(saving.migrate_statistics(store, self))


@register
class Standardize(_Running):
    """Scales each entry of one `Box` to mean 0 and standard deviation `spread`. Starts as identity.

    Args:
        part: The index of that `Box` among the observation's leaves.
        shape: Its shape.
        spread: The standard deviation of the outputs.
    """

    #: The `Box`'s low and high, if the agent has set them.
    bounds: Any = None

    def __init__(self, part: int, shape: Any, spread: float = 1.0, **kwargs: Any) -> None:
        # Rows: mean, gain, output limit, standard deviation and count.
        start = np.multiply.outer([0, 1, float(np.finfo("float32").max), 0, 0], np.ones(shape))
        super().__init__(start, **kwargs)
        self.part, self.shape, self.spread = part, tuple(shape), spread

    def call(self, inputs: Tensor) -> Tensor:
        centre, gain, limit = (self.statistics[row] for row in range(3))
        return ops.minimum(ops.maximum((inputs - centre) * gain, -limit), limit)

    def merged(self, values: np.ndarray, counts: bool = True) -> np.ndarray:
        """Returns the statistics updated with a batch. `counts=False` only initialises them."""
        centre, _, _, deviation, count = before = self.read()
        seen, size = count.max(), len(values)
        if seen < 0 or (seen and not counts):
            return before
        values = values.reshape(size, *self.shape).astype(self.variable_dtype).astype(np.float64)
        start = 0
        while start < size:  # Growing chunks, so that outliers in the first batch are clipped too.
            known = seen + start
            piece = values[start : start + max(int(known), _FEWEST_VALUES)]
            if known >= _FEWEST_VALUES:
                reach = np.where(deviation > 0, _OUTLIER_DEVIATIONS * deviation, np.inf)
                piece = np.clip(piece, centre - reach, centre + reach)
            centre, deviation = _moments(centre, deviation, known, piece)
            start += len(piece)
        # Until an entry has varied, scale it by its bounds instead.
        low, high = self.bounds
        width = np.where(deviation > 0, deviation, np.where(high > low, (high - low) / 2, np.inf))
        limit, count = MOST_DEVIATIONS * self.spread, seen + size * counts
        return np.stack(np.broadcast_arrays(centre, self.spread / width, limit, deviation, count))

    def rounds_away(self, values: np.ndarray) -> bool:
        """Whether an entry of a large batch varies by only a few float32 rounding steps."""
        if len(values) < 100 or values.dtype.itemsize < 8 or self.variable_dtype == "float64":
            return False
        span, size = np.ptp(values, 0), np.abs(values).max(0).astype(np.float32)
        if values.dtype.kind != "f":
            span = span * (size > 2**24)
        return bool(((span > 1e-10 * size) & (span < 8 * np.spacing(size))).any())

    def serves(self, model: keras.Model, spaces: Any) -> bool:
        """Whether this layer is applied directly to `model`'s input for its observation part."""
        leaf = spaces.leaves[self.part] if self.part < len(spaces.leaves) else None
        if leaf is None or not is_graph_model(model) or leaf.choices:
            return False
        is_input = any(x is self.input and x.name == f"input_{leaf.name}" for x in model.inputs)
        return is_input and (leaf.space.shape or (1,)) == self.shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "part": self.part,
            "shape": self.shape,
            "spread": self.spread,
        }


class Returns(NamedTuple):
    """The statistics of the discounted sum of the rewards so far in an episode.

    Attributes:
        scale: What a loss's rewards are divided by.
        offset: Where values start: the mean reward times the mean horizon.
        mean_end: The mean of one minus the discount, which is one over that horizon.
        varied: Whether the rewards of the first steps were not all equal.
    """

    scale: float = 1.0
    offset: float = 0.0
    steps: float = 0.0
    mean: float = 0.0
    deviation: float = 0.0
    peak: float = 0.0
    mean_reward: float = 0.0
    mean_end: float = 0.0
    varied: float = 0.0

    def automatic_floor(self, rewards: np.ndarray) -> float:
        """Returns the floor of the scale that `"auto"` stands for, given the next rewards.

        The floor keeps an agent looking for a reward of about 1 that it has not met. It also
        blurs small gaps between actions, so it goes if the first steps bring such a reward.
        """
        early = rewards[: max(0, _FIRST_STEPS - int(self.steps))]
        is_common = np.abs(early).max(initial=0) >= EXPECTED_REWARD / 2
        has_gone = self.steps > 0 and self.scale < EXPECTED_REWARD
        return 0.0 if is_common or has_gone else EXPECTED_REWARD

    def merged(self, sums: Any, rewards: Any, ends: Any, least_scale: float) -> "Returns":
        """Returns updated statistics, given each step's discounted sum, reward and 1 - discount."""
        if self.steps < 0:
            return self
        share, peak = len(sums) / (self.steps + len(sums)), max(self.peak, np.abs(sums).max())
        mean, deviation = _moments(self.mean, self.deviation, self.steps, sums)
        reward = self.mean_reward + share * (rewards.mean() - self.mean_reward)
        end = self.mean_end + share * (ends.mean() - self.mean_end)
        # If all rewards are equal, only episode ends distinguish states. Values then start at 0,
        # which with a per-step cost is optimistic about unvisited states.
        usual = self.mean_reward if self.steps else rewards[0]
        varied = self.varied or (self.steps < _FIRST_STEPS and (rewards != usual).any())
        scale = max(least_scale, _SHARE_OF_SPREAD * max(deviation, peak / _MOST_SPREADS)) or 1.0
        offset, count = reward / end if varied and end else 0.0, self.steps + len(sums)
        return Returns(scale, offset, count, mean, deviation, peak, reward, end, varied)


@register
class ReturnScale(_Running):
    """Turns numbers near 1 into returns, or into a `power` of them. It starts as identity."""

    def __init__(self, power: float = 1.0, **kwargs: Any) -> None:
        super().__init__(np.array(Returns()), **kwargs)
        self.power = power

    def call(self, inputs: Tensor) -> Tensor:
        scale, offset, is_scaled = self.statistics[0], self.statistics[1], id(self) in _SCALED.get()
        if self.power != 1:
            return inputs if is_scaled else inputs * scale**self.power
        return inputs + offset / scale if is_scaled else inputs * scale + offset

    def serves(self, model: keras.Model, spaces: Any) -> bool:
        """Whether this layer's output is an output of `model`."""
        return is_graph_model(model) and any(x is self.output for x in model.outputs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"power": self.power}


def _moments(mean: Any, deviation: Any, count: float, values: np.ndarray) -> tuple[Any, Any]:
    """Returns the mean and standard deviation of `count` earlier values and a batch together."""
    share, own = len(values) / (count + len(values)), values.mean(0)
    mean = mean if count else own
    variance = (1 - share) * (deviation**2 + share * (own - mean) ** 2) + share * values.var(0)
    return mean + share * (own - mean), np.sqrt(variance)
