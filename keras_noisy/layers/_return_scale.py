"""The last layer of a default network that estimates returns."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_noisy import saving
from keras_noisy._common.parts import register
from keras_noisy.layers._noisy import Shape, Tensor


class OutputUnits(NamedTuple):
    """What a `ReturnScale` layer's one weight holds.

    Attributes:
        scale, level: An output is `input * scale + level`.
        seen: How many steps these were measured on. A negative number freezes them.
        peak: The size of the largest return, which is 0 while every reward has been 0.
    """

    scale: float = 1.0
    level: float = 0.0
    seen: float = 0.0
    peak: float = 0.0


# The weight's length, and the place of each field in it, are file format.
_SIZE = 9
_PLACES = [0, 1, 2, 5]


class _Reading(NamedTuple):
    layers: frozenset[int]
    unit: Tensor | None
    offset: Tensor


_READING: contextvars.ContextVar[_Reading | None] = contextvars.ContextVar(
    "keras_noisy_reading", default=None
)


@contextlib.contextmanager
def returns_in(layers: list["ReturnScale"], unit: Tensor | None, offset: Tensor) -> Iterator[None]:
    """Within the block, these layers give `(return - offset) / unit`, and lose no digit by it."""
    token = _READING.set(_Reading(frozenset(map(id, layers)), unit, offset))
    try:
        yield
    finally:
        _READING.reset(token)


@register
class ReturnScale(keras.layers.Layer):
    """Turns numbers near 1 into returns, or into a `power` of them. It starts as the identity."""

    def __init__(self, power: float = 1.0, **kwargs: Any) -> None:
        kwargs.setdefault("dtype", keras.config.dtype_policy().variable_dtype)
        super().__init__(**kwargs)
        self.power = power
        self.statistics = self.add_weight((_SIZE,), "zeros", trainable=False, name="statistics")
        self.write(OutputUnits())
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        scale = self.statistics[0]
        level = self.statistics[1]
        reading = _READING.get()
        if reading is not None and id(self) in reading.layers:
            level = level - ops.cast(reading.offset, level.dtype)
            if reading.unit is not None:
                scale = scale / ops.cast(reading.unit, scale.dtype)
                level = level / ops.cast(reading.unit, scale.dtype)
        if self.power != 1:
            return inputs * scale**self.power
        return inputs * scale + level

    def read(self) -> OutputUnits:
        return OutputUnits(*ops.convert_to_numpy(self.statistics)[_PLACES].tolist())

    def write(self, units: OutputUnits) -> None:
        values = np.zeros(_SIZE, self.variable_dtype)
        values[_PLACES] = list(units)
        self.statistics.assign(values)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(saving.migrate_statistics(store, self))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"power": self.power}
