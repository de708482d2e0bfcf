"""A layer that brings inputs in any units near to a mean of 0 and a deviation of 1."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_noisy import saving
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy._common.spread import measure_spread
from keras_noisy.layers._noisy import Shape, Tensor

#: An output stays within this many deviations, so that no wild reading swamps a network.
MOST_DEVIATIONS = 10.0
#: The limit of a layer that limits nothing.
NO_LIMIT = float(np.finfo(np.float32).max)
#: These dtypes hold digits that a cast to float32 would lose.
WIDE_DTYPES = ("float64", "int32", "int64", "uint32", "uint64")
# Training calls measure this many values of each feature. The layer is a fixed function after that.
_ENOUGH_VALUES = 10_000

_IS_IN_AGENT = contextvars.ContextVar("keras_noisy_is_in_agent", default=False)


@contextlib.contextmanager
def measured_by_agent() -> Iterator[None]:
    """Within the block, a training call of a `Standardize` leaves its statistics alone."""
    token = _IS_IN_AGENT.set(True)
    try:
        yield
    finally:
        _IS_IN_AGENT.reset(token)


class InputUnits(NamedTuple):
    """The rows of a `Standardize` layer's one weight.

    Attributes:
        centre, gain, limit: An output is `(input - centre) * gain`, within plus or minus `limit`.
        remainder: What rounding `centre` to the weight's dtype left out.
        seen: How many values these were measured on. A negative number freezes them.
    """

    centre: np.ndarray
    gain: np.ndarray
    limit: np.ndarray
    remainder: np.ndarray
    seen: np.ndarray


@register
class Standardize(keras.layers.Layer):
    """Takes off each feature's mean, divides by its deviation, and limits it to ten deviations.

    Put it straight after the input. It starts as the identity, and gets its statistics in one of
    three ways: an agent keeps them up to date, `adapt` sets them, or else the first training calls
    measure them. Wild readings are left out of them. No epsilon is used, so any units will do.

    With `keras.Input(shape, dtype="float64")` the mean is taken off in float64, so that an offset
    such as that of a Unix time costs no digits. On JAX and PyTorch, Keras's default is to narrow
    such an input to float32 before any layer sees it.

    Args:
        axis: The axis, or the axes, of the features. All positions along the other axes share
            their statistics, as the items of a set or the pixels of an image should. `None` is one
            mean and one deviation for the whole input.
        spread: The standard deviation of the outputs.

    Examples:
        >>> layer = kn.layers.Standardize()
        >>> layer.adapt([[4950.0], [5050.0]])
        >>> float(layer(np.float32([[5100]]))[0, 0])
        2.0
    """

    #: The `Box` that it reads, if an agent has made it. Older files of bare weights need that.
    space: Any = None

    def __init__(
        self, axis: int | Sequence[int] | None = -1, *, spread: float = 1.0, **kwargs: Any
    ) -> None:
        kwargs.setdefault("dtype", keras.config.dtype_policy().variable_dtype)
        super().__init__(**kwargs | {"autocast": False})
        self.axis = axis if axis is None or isinstance(axis, int) else tuple(axis)
        self.spread = checks.positive("spread", spread)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        rank = len(input_shape)
        axes = [] if self.axis is None else np.ravel(self.axis).tolist()
        if not all(-rank < axis < rank and axis and input_shape[axis] for axis in axes):
            raise ValueError(
                f"Each `axis` of '{self.name}' must be an axis of known size after the batch axis. "
                f"Received: axis={self.axis} and input_shape={tuple(input_shape)}"
            )
        kept = {axis % rank for axis in axes}
        first = min(kept, default=rank - 1)
        shape = [input_shape[axis] if axis in kept else 1 for axis in range(first, rank)]
        self.statistics = self.add_weight(
            name="statistics",
            shape=(len(InputUnits._fields), *shape),
            initializer=_identity,
            trainable=False,
            autocast=False,
        )

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if training and self.trainable and not _IS_IN_AGENT.get():
            self._measure(inputs)
        statistics = self.statistics
        dtype = self.variable_dtype
        centred = self._centred(inputs, statistics[0], statistics[3])
        limit = self._limit()
        outputs = ops.minimum(ops.maximum(ops.multiply(centred, statistics[1]), -limit), limit)
        return outputs if self.compute_dtype == dtype else ops.cast(outputs, self.compute_dtype)

    def adapt(self, data: ArrayLike) -> None:
        """Sets the statistics to those of `data`, an array with a batch axis."""
        values = np.asarray(data, np.float64)
        if not (values.size and np.isfinite(values).all()):
            raise ValueError(
                f"'{self.name}' adapts to an array of finite numbers. Received: {values.size} "
                f"numbers, of which {np.sum(~np.isfinite(values))} are not finite"
            )
        if not self.built:
            self.build((None, *values.shape[1:]))
        shape = self.statistics.shape[1:]
        shared = self._shared_axes(values.ndim)
        kept = [axis for axis in range(values.ndim) if axis not in shared]
        if [values.shape[axis] for axis in kept] != [size for size in shape if size > 1]:
            raise ValueError(
                f"'{self.name}' has features of shape {tuple(shape)}. "
                f"Received: data of shape {values.shape}"
            )
        columns = values.transpose(*shared, *kept).reshape(-1, np.prod(shape))
        centre, deviation = measure_spread(columns)
        gain = self.spread / np.where(deviation > 0, deviation, np.inf)
        self.write(
            centre=centre.reshape(shape),
            gain=gain.reshape(shape),
            limit=MOST_DEVIATIONS * self.spread,
            seen=max(len(columns), _ENOUGH_VALUES),
        )

    def read(self) -> InputUnits:
        """Returns the statistics in float64."""
        return InputUnits(*np.asarray(ops.convert_to_numpy(self.statistics), np.float64))

    def write(self, centre: ArrayLike, gain: ArrayLike, limit: ArrayLike, seen: ArrayLike) -> None:
        """Sets the statistics. Each argument is broadcast over the features."""
        rounded = np.asarray(centre, self.variable_dtype)
        remainder = np.asarray(centre, np.float64) - rounded
        rows = InputUnits(*map(np.asarray, (rounded, gain, limit, remainder, seen)))
        values = [np.broadcast_to(row, self.statistics.shape[1:]) for row in rows]
        self.statistics.assign(np.stack(values).astype(self.variable_dtype))

    def _limit(self) -> Tensor:
        return self.statistics[2]

    def _centred(self, inputs: Tensor, centre: Tensor, remainder: Tensor) -> Tensor:
        dtype = self.variable_dtype
        wide = _wide_float()
        if wide is None or ops.dtype(inputs) not in WIDE_DTYPES:
            return ops.subtract(ops.cast(inputs, dtype), centre)
        # The operators keep float64, which Keras's own functions would narrow.
        whole_centre = ops.cast(centre, wide) + ops.cast(remainder, wide)
        return ops.cast(ops.cast(inputs, wide) - whole_centre, dtype)

    def _shared_axes(self, rank: int) -> list[int]:
        shape = self.statistics.shape[1:]
        padded = (1,) * (rank - len(shape)) + tuple(shape)
        return [axis for axis, size in enumerate(padded) if size == 1]

    def _measure(self, inputs: Tensor) -> None:
        """Merges a training batch into the statistics, until they have seen enough."""
        dtype = self.variable_dtype
        shape = self.statistics.shape[1:]
        old = ops.convert_to_tensor(self.statistics.value)
        centre, gain, _, remainder, count = ops.unstack(old)
        shared = self._shared_axes(len(inputs.shape))
        kept = [axis for axis in range(len(inputs.shape)) if axis not in shared]
        batch = ops.reshape(ops.transpose(inputs, [*shared, *kept]), (-1, *shape))
        # The first median stays the centre's rounded part, and the remainder then finds the mean.
        centre = ops.where(count == 0, ops.median(ops.cast(batch, dtype), axis=0), centre)
        values = _without_wild(self._centred(batch, centre, ops.zeros_like(centre)))
        size = ops.cast(ops.shape(values)[0], dtype)
        # A feature that has not varied yet is still to be measured.
        count = ops.where(gain == 0, ops.minimum(count, size), count)
        share = size / (count + size)
        shift = ops.mean(values, axis=0) - remainder
        variance = ops.square(ops.divide_no_nan(self.spread * ops.ones_like(gain), gain))
        variance = (1 - share) * (variance + share * shift**2) + share * ops.var(values, axis=0)
        remainder = remainder + share * shift
        new_centre = centre + remainder
        new = [
            new_centre,
            ops.divide_no_nan(self.spread * ops.ones_like(gain), ops.sqrt(variance)),
            MOST_DEVIATIONS * self.spread * ops.ones_like(gain),
            remainder - (new_centre - centre),
            count + size,
        ]
        is_open = ops.logical_and(count >= 0, count < _ENOUGH_VALUES)
        self.statistics.assign(ops.stop_gradient(ops.where(is_open, ops.stack(new), old)))

    def compute_output_spec(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return keras.KerasTensor(inputs.shape, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(saving.migrate_statistics(store, self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(saving.migrate_standardize_config(config))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"axis": self.axis, "spread": self.spread}


def _identity(shape: Shape, dtype: str) -> Tensor:
    rows = np.multiply.outer([0, 1, NO_LIMIT, 0, 0], np.ones(shape[1:]))
    return ops.convert_to_tensor(rows, dtype)


def _wide_float() -> str | None:
    """JAX has no float64 unless the user turns it on, and narrows the inputs before this layer."""
    return None if keras.backend.backend() == "jax" else "float64"


def _without_wild(values: Tensor) -> Tensor:
    """Puts each column's median in place of the values that lie far beyond nearly all others."""
    median = ops.median(values, axis=0)
    distance = ops.abs(values - median)
    reach = ops.quantile(distance, 0.7, axis=0, method="lower")
    is_wild = ops.logical_and(reach > 0, distance > MOST_DEVIATIONS * reach)
    return ops.where(is_wild, median, values)
